package netdev

import (
	"net/netip"
	"slices"

	"ipoibd/internal/host"
)

// member is an address or a group of the interface. A group's value is the prefix
// of that one address.
type member struct {
	key   memberKey
	value host.Address
}

// memberKey is what the kernel tells members apart by. Only an IPv4 address can
// be there several times, with different subnets or peers.
type memberKey struct {
	addr   netip.Addr
	subnet netip.Prefix
}

func groupMember(group netip.Addr) member {
	return member{memberKey{addr: group}, host.Address{Prefix: netip.PrefixFrom(group, group.BitLen())}}
}

type memberChange struct {
	member
	present bool
}

// members turns notifications and listings, which may repeat each other, into one
// event for each real change.
type members struct {
	listing
	// reported is what the events so far add up to. While a listing runs, the
	// worker reads it and the loop leaves it alone.
	reported map[memberKey]host.Address
	// uses counts the members that look alike in an event: one address, many peers.
	uses     map[host.Address]int
	inFamily [2]int

	// The changes yet to be applied: those that a listing found, and after them
	// those announced since it began.
	found, announced []memberChange
}

func newMembers() members {
	return members{reported: map[memberKey]host.Address{}, uses: map[host.Address]int{}}
}

func (s *members) announce(m member, present bool) {
	if len(s.announced) == maxBacklog {
		s.announced, s.wanted = nil, true
	}
	s.announced = append(s.announced, memberChange{m, present})
}

// hasWork reports whether there are changes that can be applied now.
func (s *members) hasWork() bool { return !s.running && len(s.found)+len(s.announced) > 0 }

// current reports whether every known change has been reported.
func (s *members) current() bool { return !s.wanted && !s.running && !s.hasWork() }

// apply takes in up to limit changes, and reports each that is a real one.
func (s *members) apply(limit int, report func(value host.Address, added bool)) {
	for ; limit > 0 && s.hasWork(); limit-- {
		queue := &s.found
		if len(s.found) == 0 {
			queue = &s.announced
		}
		c := pop(queue)
		old, had := s.reported[c.key]
		if had && c.present && old == c.value {
			continue
		}
		if had {
			delete(s.reported, c.key)
			s.inFamily[familyOf(c.key.addr)]--
			if s.uses[old]--; s.uses[old] == 0 {
				delete(s.uses, old)
				report(old, false)
			}
		}
		if c.present {
			s.reported[c.key] = c.value
			s.inFamily[familyOf(c.key.addr)]++
			if s.uses[c.value]++; s.uses[c.value] == 1 {
				report(c.value, true)
			}
		}
	}
}

// withdraw queues the removal of up to limit members in place of every other change,
// and reports whether none is left.
func (s *members) withdraw(limit int) bool {
	if s.running {
		return false
	}
	s.found, s.announced = nil, nil
	for key, value := range s.reported {
		if s.found = append(s.found, memberChange{member{key, value}, false}); len(s.found) == limit {
			break
		}
	}
	return len(s.reported) == 0
}

// pop takes a queue's first item, and lets go of the memory with the last.
func pop[T any](queue *[]T) T {
	first := (*queue)[0]
	if *queue = (*queue)[1:]; len(*queue) == 0 {
		*queue = nil
	}
	return first
}

// compare returns the changes that turn what was reported into what is listed.
// Absence from a list that is not whole means nothing.
func (s *members) compare(listed []member, whole bool) (changes []memberChange, removals int) {
	present := make(map[memberKey]bool, len(listed))
	for _, m := range listed {
		present[m.key] = true
	}
	for key, value := range s.reported {
		if whole && !present[key] {
			changes = append(changes, memberChange{member{key, value}, false})
		}
	}
	removals = len(changes)
	for _, m := range listed {
		if s.reported[m.key] != m.value {
			changes = append(changes, memberChange{m, true})
		}
	}
	return changes, removals
}

// adopt returns the loop's part of a listing.
func (s *members) adopt(changes []memberChange, whole bool) func() {
	return func() {
		s.found = changes
		s.wanted = s.wanted || !whole
	}
}

type addressTable struct{ members }

func (t *addressTable) list(from source) func() (func(), error) {
	t.found, t.announced = nil, nil // the listing will show their outcome
	return func() (func(), error) {
		listed, whole, err := from.addresses()
		changes, _ := t.compare(listed, whole)
		return t.adopt(changes, whole), err
	}
}

type groupTable struct{ members }

func (t *groupTable) list(from source) func() (func(), error) {
	t.found, t.announced = nil, nil // the listing will show their outcome
	return func() (func(), error) {
		groups, err := from.groups()
		changes, removals := t.compare(groupMembers(groups), err == nil)
		if removals > 0 {
			// The kernel's lists skip an entry if an earlier one goes while they are
			// being read, so a group has been left only if it is missing twice.
			var again []netip.Addr
			again, err = from.groups()
			changes, _ = t.compare(groupMembers(slices.Concat(groups, again)), err == nil)
		}
		return t.adopt(changes, err == nil), err
	}
}

func groupMembers(groups []netip.Addr) []member {
	list := make([]member, len(groups))
	for i, group := range groups {
		list[i] = groupMember(group)
	}
	return list
}
