package netns

import (
	"bytes"
	"math/rand/v2"
	"slices"
	"strings"
	"testing"
)

// The topology is meetStranger throughout this file.

func TestWhatRealAdaptersSendIsAccepted(t *testing.T) {
	onBothUnderlays(t, func(t *testing.T, u underlay) {
		s := meetStranger(t, u)
		qpn, psn := s.connect()
		for name, habit := range map[string]func(*crafted){
			"a zero UDP checksum":     func(*crafted) {},
			"source port 0":           func(c *crafted) { c.sourcePort = 0 },
			"a hashed source port":    func(c *crafted) { c.sourcePort = 0xd3a7 },
			"any IPv4 identification": func(c *crafted) { c.id = 0x718c },
			"the last identification": func(c *crafted) { c.id = 0xffff },
			"MigReq":                  func(c *crafted) { c.flags = 0x40 },
			"a solicited event":       func(c *crafted) { c.flags = 0x80 },
			"DSCP 26 and ECN capable": func(c *crafted) { c.class = 26<<2 | 2 },
			"congestion experienced":  func(c *crafted) { c.class = 3 },
			"FECN and BECN":           func(c *crafted) { c.congestion = 0xc0 },
			"a limited member's key":  func(c *crafted) { c.pkey = 0x7fff },
		} {
			s.send(s.datagram(s.letter("UD with " + name)).with(habit))
			s.delivers("UD with " + name)
			s.send(s.craft(opSendOnly, qpn, s.letter("RC with "+name)).at(psn).with(habit))
			s.delivers("RC with " + name)
			psn++
		}

		// As a ConnectX-4 sends it.
		notice := s.craft(opCongestion, qpn, make([]byte, 16)).with(func(c *crafted) {
			c.sourcePort, c.class, c.id, c.congestion = 0, 0xc2, 0x718c, 0x40
		})
		s.isCounted("a congestion notice", "congestion_notices", notice)
		s.send(s.craft(opSendOnly, qpn, s.letter("after the notice")).at(psn))
		s.delivers("after the notice")

		for reason, count := range s.target.status().Drops {
			if count > 0 {
				t.Errorf("%d packets were dropped as %s", count, reason)
			}
		}
	})
}

func TestMalformedPacketsAreCountedAndDropped(t *testing.T) {
	onBothUnderlays(t, func(t *testing.T, u underlay) {
		s := meetStranger(t, u)
		letter := s.letter("this must not arrive")
		good := s.datagram(letter)
		damaged := func(damage func([]byte) []byte) crafted { return good.with(func(c *crafted) { c.damage = damage }) }
		cut := func(n int) crafted { return damaged(func(p []byte) []byte { return p[:n] }) }
		arp := s.arpRequest(s.ip4)
		shortened := func(message []byte) (packets []crafted) {
			for n := range message {
				packets = append(packets, s.datagram(message[:n]))
			}
			return packets
		}
		log := s.daemon.log()

		s.isCounted("cut inside the headers", "bad_transport", cut(0), cut(1), cut(11), cut(12), cut(16), cut(20))
		s.isCounted("cut inside a word", "bad_transport", cut(41), cut(42), cut(43))
		s.isCounted("longer than any MTU", "bad_transport", s.datagram(slices.Concat(letter, make([]byte, 4096))))
		s.isCounted("another version", "bad_transport", good.with(func(c *crafted) { c.flags = 1 }))
		s.isCounted("other transports", "bad_transport", s.craft(0x24, s.qpn, letter), s.craft(0x65, s.qpn, good.rest), s.craft(0xff, s.qpn, nil))
		s.isCounted("cut inside the payload", "bad_icrc", cut(40))
		s.isCounted("a flipped bit", "bad_icrc", damaged(func(p []byte) []byte { p[len(p)-8] ^= 1; return p }))
		s.isCounted("nobody's queue pair", "unknown_qp", s.craft(opDatagram, s.qpn^1, good.rest), s.craft(opDatagram, 0, good.rest))
		s.isCounted("a short IP packet", "malformed", shortened(letter)...)
		s.isCounted("a short ARP request", "malformed", shortened(arp)...)
		s.isCounted("IPv4 called IPv6", "malformed", s.datagram(slices.Concat([]byte{0x86, 0xdd}, letter[2:])))
		s.isCounted("another EtherType", "unknown_type", s.datagram(slices.Concat([]byte{0x81, 0x37}, letter[2:])))
		s.isCounted("a short MAD", "bad_mad", s.management(nil), s.management(cmMessage(cmREQ, nil)[:252]))
		s.isCounted("a MAD of another version", "bad_mad", s.management(slices.Concat([]byte{9}, cmMessage(cmREQ, nil)[1:])))

		if now := s.daemon.log(); now != log {
			t.Errorf("bad packets were logged:\n%s", strings.TrimPrefix(now, log))
		}
		// The whole request is answered, so the short ones failed for their length.
		s.send(s.datagram(arp))
		s.awaitReply(func(p []byte) bool { return p[0] == opDatagram && bytes.HasPrefix(p[deth:], arp[:4]) })
	})
}

func TestOutOfStatePacketsAreCountedAndDropped(t *testing.T) {
	const ack, nakSequence, nakInvalid = 0x1f, 0x60, 0x61
	t.Parallel()
	s := meetStranger(t, jumbo)
	unwanted := s.letter("this must not arrive")
	acknowledgement := be32(ack << 24)

	s.isCounted("RC with no connection", "unknown_qp", s.craft(opSendOnly, s.qpn, unwanted), s.craft(opAcknowledge, s.qpn^1, acknowledgement))
	ids := slices.Concat(be32(1), be32(2))
	s.isCounted("answers to no request", "stray_mad", s.management(cmMessage(cmRTU, ids)), s.management(cmMessage(cmREJ, ids)))

	qpn, psn := s.connect()
	data := s.craft(opSendOnly, qpn, unwanted)
	s.isCounted("an old PSN", "duplicate", data.at(psn-1))
	s.awaitSyndrome(ack)
	s.isCounted("a PSN after a gap", "out_of_sequence", data.at(psn+1))
	s.awaitSyndrome(nakSequence)
	s.isCounted("an ACK for nothing", "bad_transport", s.craft(opAcknowledge, qpn, acknowledgement).at(1000))
	s.send(s.craft(opSendOnly, qpn, s.letter("still connected")).at(psn))
	s.delivers("still connected")

	s.isCounted("a middle with no first", "bad_transport", s.craft(opSendMiddle, qpn, make([]byte, 1024)).at(psn+1))
	s.awaitSyndrome(nakInvalid)
	s.isCounted("data after the end", "unknown_qp", data.at(psn+1))
	s.target.awaitQueuePairs(1)
}

// Each packet is a good one with a few bytes changed and a true ICRC, so that it
// gets past the first checks.
func TestMutatedPacketsNeitherCrashNorFloodTheLog(t *testing.T) {
	const bursts, burstSize, mostLines = 100, 50, 40
	t.Parallel()
	s := meetStranger(t, jumbo, "--set log.level=debug")
	qpn, psn := s.connect()
	arp := s.arpRequest(s.target.ip4) // a rival for the address, which is worth a warning
	note := slices.Concat([]byte("\x88\xb5\x00\x00IPBD\x01\x01\x0f\xfc\x04\x00\x00\x00"), be32(strangerQPN), gidOf(s.underlay), s.request(s.underlay).rest[8:])
	originals := []crafted{
		s.datagram(arp), s.datagram(s.arpRequest(s.ip4)), s.datagram(note), s.request(s.underlay),
		s.management(cmMessage(cmREP, be32(strangerCommID))),
		s.craft(opSendOnly, qpn, arp).at(psn),
		s.craft(opSendFirst, qpn, make([]byte, 1024)).at(psn + 1),
		s.craft(opRDMAWrite, qpn, make([]byte, 32)).at(psn + 2),
	}
	random := rand.New(rand.NewPCG(1, 1))
	for range bursts {
		for range burstSize {
			s.send(originals[random.IntN(len(originals))].with(func(c *crafted) {
				for range 1 + random.IntN(4) {
					c.rest[random.IntN(len(c.rest))] = byte(random.Uint32())
				}
			}))
		}
		s.catchUp()
	}

	status := s.target.status()
	if status.Counters["duplicate_addresses"] == 0 || status.Counters["connections_refused"] == 0 || status.Drops["malformed"] == 0 {
		t.Errorf("the packets did not get far: %v %v", status.Counters, status.Drops)
	}
	lines := strings.Count(s.daemon.log(), "\n")
	t.Logf("%d packets drew %d lines of log", bursts*burstSize, lines)
	if lines > mostLines {
		t.Errorf("the log has %d lines", lines)
	}
}
