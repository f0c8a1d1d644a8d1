package slab

// Take puts an empty large slot on the sender's account, for the sender to fill.
// It counts as one message, and reports false as Put does.
func (p *Pool) Take(s *Share) (id ID, room []byte, ok bool) {
	if !p.admits(&p.large, s.large) {
		return 0, nil, false
	}
	m, ok := p.Put(s, nil, nil)
	if !ok {
		return 0, nil, false
	}
	large := p.large.take()
	p.refer(s, large)
	p.small.slots[m.ID].large = large
	return m.ID, p.large.bytes(large), true
}
