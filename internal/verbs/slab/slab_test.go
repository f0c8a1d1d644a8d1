package slab

import (
	"bytes"
	"math/rand/v2"
	"slices"
	"testing"
)

func newPool(t *testing.T, c Config) *Pool {
	t.Helper()
	p, err := New(c)
	if err != nil {
		t.Fatal(err)
	}
	t.Cleanup(func() { p.Close() })
	return p
}

func flood(p *Pool, s *Share, size int) {
	for ok := true; ok; {
		_, ok = p.Put(s, []byte("head"), p.Buffer()[:size])
	}
}

func TestOnlyLargeLentBodiesStayInPlace(t *testing.T) {
	for _, c := range []struct {
		name         string
		lent         bool
		from, to     int
		wantedCopied int
	}{
		{"whole packet", true, 10, 65530, 4},
		{"piece of a large packet", true, 8000, 10000, 4},
		{"small packet", true, 10, 2010, 2004},
		{"crumb of a large packet", true, 8000, 8100, 104},
		{"caller's memory", false, 0, 9000, 9004},
	} {
		p := newPool(t, Config{Large: 4, Small: 4})
		buffer := make([]byte, LargeLen)
		if c.lent {
			buffer = p.Buffer()
		}
		m, ok := p.Put(new(Share), []byte("head"), buffer[c.from:c.to])
		if !ok || m.Copied != c.wantedCopied || m.Len() != 4+c.to-c.from {
			t.Errorf("%s: accepted %v, copied %d of %d bytes", c.name, ok, m.Copied, m.Len())
		}
		if c.lent && (address(p.Buffer()) != address(buffer)) != (m.Copied == 4) {
			t.Errorf("%s: Buffer must move on exactly when the body was kept", c.name)
		}
	}
}

func TestStalledSendersLeaveRoom(t *testing.T) {
	for _, size := range []int{100, 60000} {
		p := newPool(t, Config{Large: 32, Small: 64, Reserve: 50, Control: 1})
		for range 50 {
			s := new(Share)
			if flood(p, s, size); s.Messages() == 0 || s.Messages() > 32 {
				t.Fatalf("a sender of %d bytes got %d messages in", size, s.Messages())
			}
		}
		var live Share
		for range 100 {
			m, ok := p.Put(&live, nil, p.Buffer()[:size])
			if !ok {
				t.Fatalf("a live sender of %d bytes was starved", size)
			}
			p.Release(m.ID)
		}
	}
}

func TestControlSlotsAreApart(t *testing.T) {
	p := newPool(t, Config{Large: 2, Small: 2, Reserve: 1, Control: 1})
	for range 10 {
		flood(p, new(Share), 9000)
	}
	m, first := p.PutControl([]byte("arp"))
	_, second := p.PutControl([]byte("arp"))
	p.Release(m.ID)
	if _, third := p.PutControl([]byte("arp")); !first || second || !third {
		t.Errorf("one control slot gave %v, %v, and after a release %v", first, second, third)
	}
}

func TestMessagesKeepTheirContent(t *testing.T) {
	p := newPool(t, Config{Large: 6, Small: 24, Reserve: 1})
	random, source := rand.New(rand.NewPCG(1, 2)), rand.NewChaCha8([32]byte{})
	type held struct {
		Message
		want []byte
	}
	var all []held
	var shares [4]Share
	release := func(i int) {
		if h := all[i]; !bytes.Equal(slices.Concat(h.Head, h.Body), h.want) || int(h.ID) >= p.Messages() {
			t.Fatalf("message %d changed in the pool", h.ID)
		}
		p.Release(all[i].ID)
		all = slices.Delete(all, i, i+1)
	}
	for range 1000 {
		buffer := p.Buffer()[:20000]
		_, _ = source.Read(buffer)
		for range 3 {
			from := random.IntN(10000)
			head, body := buffer[:random.IntN(60)], buffer[from:from+random.IntN(10000)]
			if m, ok := p.Put(&shares[random.IntN(4)], head, body); ok {
				all = append(all, held{m, slices.Concat(head, body)})
			}
			if len(all) > 0 && random.IntN(2) == 0 {
				release(random.IntN(len(all)))
			}
		}
	}
	for len(all) > 0 {
		release(0)
	}
	if shares != [4]Share{} || p.large.room != 7 || p.small.room != 25 {
		t.Errorf("accounts leaked: %v, room for %d and %d", shares, p.large.room, p.small.room)
	}
}

func TestLaterSlotsWaitForGrow(t *testing.T) {
	p := newPool(t, Config{Large: 16, Later: 12, Small: 64, Reserve: 1})
	first, later := p.Regions()
	within := func(region, b []byte) bool { return address(b)-address(region) <= uintptr(len(region)-len(b)) }
	fill := func(grown bool) (taken int) {
		for {
			m, ok := p.Put(new(Share), nil, p.Buffer())
			if !ok {
				return taken
			}
			if p.IsLater(m.Body) && (!grown || !within(later, m.Body)) || !p.IsLater(m.Body) && !within(first, m.Body) {
				t.Fatalf("message %d lies outside its region", m.ID)
			}
			taken++
		}
	}
	if taken := fill(false); taken != 5 || !within(first, p.Buffer()) {
		t.Errorf("before Grow, the pool took %d messages, or lends what is not pinned", taken)
	}
	p.Grow()
	if taken := fill(true); taken != 12 {
		t.Errorf("after Grow, the pool took %d more messages", taken)
	}
}
