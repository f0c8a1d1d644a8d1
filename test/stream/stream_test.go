package stream

import (
	"bytes"
	"testing"
	"time"
)

// recording keeps each datagram that is written to it.
type recording [][]byte

func (r *recording) Write(p []byte) (int, error) {
	*r = append(*r, bytes.Clone(p))
	return len(p), nil
}

// Every claim of "nothing lost" rests on the tally noticing each kind of harm.
func TestTallyNoticesEachKindOfHarm(t *testing.T) {
	var sent recording
	if n, err := Send(t.Context(), &sent, Spec{Size: 100, Rate: 1e6, Count: 4}); n != 4 || err != nil {
		t.Fatalf("Send = %d, %v", n, err)
	}
	flipped := bytes.Clone(sent[1])
	flipped[99] ^= 1
	end := sent[len(sent)-1]

	for name, c := range map[string]struct {
		arrivals [][]byte
		want     Report
	}{
		"unharmed":      {sent, Report{Sent: 4}},
		"first lost":    {sent[1:], Report{Sent: 4, Lost: 1}},
		"last lost":     {[][]byte{sent[0], sent[1], sent[2], end}, Report{Sent: 4, Lost: 1}},
		"all lost":      {[][]byte{end}, Report{Sent: 4, Lost: 4}},
		"repeated":      {[][]byte{sent[0], sent[1], sent[2], sent[1], sent[3], end}, Report{Sent: 4, Repeated: 1}},
		"reordered":     {[][]byte{sent[0], sent[2], sent[1], sent[3], end}, Report{Sent: 4, Reordered: 1}},
		"bit flipped":   {[][]byte{sent[0], flipped, sent[2], sent[3], end}, Report{Sent: 4, Lost: 1, Damaged: 1}},
		"cut short":     {[][]byte{sent[0], sent[1][:50], sent[2][:3], sent[3], end}, Report{Sent: 4, Lost: 2, Damaged: 2}},
		"nothing heard": {nil, Report{}},
	} {
		var tally tally
		for _, datagram := range c.arrivals {
			tally.add(datagram, time.Time{})
		}
		if got := tally.report(); got != c.want || got.Perfect() != (name == "unharmed") {
			t.Errorf("%s: %v (perfect: %v), want %v", name, got, got.Perfect(), c.want)
		}
	}
}

func TestDigestsTellAWholeTransferFromAHarmedOne(t *testing.T) {
	const size = 300_000
	var wire bytes.Buffer
	sent, err := Upload(t.Context(), &wire, size, 0)
	if err != nil || sent.Bytes != size {
		t.Fatalf("Upload = %v, %v", sent, err)
	}
	if got, _ := Download(bytes.NewReader(wire.Bytes())); got != sent {
		t.Errorf("received %v, sent %v", got, sent)
	}
	wire.Bytes()[size/2] ^= 1
	if got, _ := Download(&wire); got == sent {
		t.Error("a flipped bit went unnoticed")
	}
}
