package ipoib

import "ipoibd/internal/peer"

func addFigures(s *PeerStatus, f *peer.Figures) {
	s.TxPackets, s.TxBytes, s.RxPackets, s.RxBytes = f.TxPackets, f.TxBytes, f.RxPackets, f.RxBytes
	s.Drops, s.Retransmits, s.SuspectSize = f.Drops, f.Retransmits, f.SuspectSize
	switch {
	case f.RxOnRC:
		s.RxTransport = "RC"
	case f.RxPackets > 0:
		s.RxTransport = "UD"
	}
	if f.LastFailure != nil {
		s.LastFailure, s.LastFailureAt = f.LastFailure.Error(), f.LastFailureAt
	}
}
