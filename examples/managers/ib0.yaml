# /etc/netplan/60-ib0.yaml, with mode 0600
# For infiniband-mode, write net.ipoib.ib0.mode = connected in /etc/ipoibd/ipoibd.conf.
network:
  version: 2
  ethernets:
    ib0:
      renderer: networkd
      addresses: [10.0.0.2/24, "fd00::2/64"]
      ignore-carrier: true
