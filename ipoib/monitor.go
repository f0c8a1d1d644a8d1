package ipoib

import (
	"context"
	"fmt"
	"slices"
	"time"

	"ipoibd/internal/capture"
	"ipoibd/internal/mad"
	"ipoibd/internal/outbox"
	"ipoibd/internal/packet"
	"ipoibd/internal/stats"
	"ipoibd/internal/verbs"
	"ipoibd/internal/wire"
)

const (
	classCM    = "cm"
	classSA    = "sa"
	classEvent = "event"
	classData  = "data"

	sent     = "tx"
	received = "rx"

	// monitorBacklog is how far a reader may fall behind before it misses records.
	monitorBacklog = 2048
)

// Monitor streams the management datagrams that this interface sends and
// receives ("cm", "sa"), its events ("event") and its packets ("data"). With no
// class it streams all but "data". A slow reader misses records, and never slows
// the link. The channel is closed when ctx or the interface ends.
func (i *Interface) Monitor(ctx context.Context, classes ...string) (<-chan Record, error) {
	known := []string{classCM, classSA, classEvent, classData}
	for _, class := range classes {
		if !slices.Contains(known, class) {
			return nil, fmt.Errorf("unknown class %q: use cm, sa, event or data", class)
		}
	}
	if len(classes) == 0 {
		classes = known[:3]
	}
	m := &monitor{classes: slices.Clone(classes), records: make(chan Record, monitorBacklog)}
	err := i.do(func(e *engine, _ time.Time) {
		m.stop = context.AfterFunc(ctx, func() {
			_ = i.do(func(e *engine, _ time.Time) { e.removeMonitor(m) }) // if closed, so is m
		})
		e.monitors.list = append(e.monitors.list, m)
		e.monitorsChanged()
	})
	return m.records, err
}

type monitor struct {
	classes []string
	records chan Record
	missed  uint64
	stop    func() bool
}

type monitors struct {
	list     []*monitor
	wantData bool
	framer   *capture.Framer
}

func (e *engine) removeMonitor(m *monitor) {
	close(m.records)
	e.monitors.list = slices.DeleteFunc(e.monitors.list, func(other *monitor) bool { return other == m })
	e.monitorsChanged()
}

func (e *engine) monitorsChanged() {
	ms := &e.monitors
	if ms.framer == nil {
		ms.framer = capture.NewFramer(e.link.port.LinkLayer == verbs.InfiniBand)
	}
	ms.wantData = slices.ContainsFunc(ms.list, func(m *monitor) bool { return slices.Contains(m.classes, classData) })
	if e.outbox.Observe = nil; ms.wantData {
		e.outbox.Observe = e.observeSent
	}
}

func (ms *monitors) closeAll() {
	for _, m := range ms.list {
		m.stop()
		close(m.records)
	}
	ms.list, ms.wantData = nil, false
}

// want reports whether a record of the class is worth making. If not, it counts
// as missed by those who have no room for it.
func (ms *monitors) want(class string) bool {
	if slices.ContainsFunc(ms.list, func(m *monitor) bool {
		return slices.Contains(m.classes, class) && len(m.records) < cap(m.records)
	}) {
		return true
	}
	for _, m := range ms.list {
		if slices.Contains(m.classes, class) {
			m.missed++
		}
	}
	return false
}

func (ms *monitors) publish(r Record) {
	for _, m := range ms.list {
		if !slices.Contains(m.classes, r.Class) {
			continue
		}
		r.Missed = m.missed
		select {
		case m.records <- r:
			m.missed = 0
		default:
			m.missed++
		}
	}
}

// observe publishes a message between us and remote, a record to a frame.
func (e *engine) observe(r Record, remote capture.End, m capture.Message) {
	local := capture.End{GID: e.link.port.GID, LID: e.link.port.LID, QPN: e.endpoint.QPN()}
	if remote.QPN == wire.ManagementQPN {
		local.QPN = wire.ManagementQPN
	}
	if m.From, m.To = local, remote; r.Direction == received {
		m.From, m.To = remote, local
	}
	if r.Remote = remote.GID.String(); remote.GID == (wire.GID{}) {
		r.Remote = fmt.Sprintf("LID %d", remote.LID)
	}
	r.Time = time.Now()
	m.Time, m.PKey = r.Time, e.link.pkey
	e.monitors.framer.Frames(m, func(frame []byte) {
		r.Frame = frame
		e.monitors.publish(r)
	})
}

func (e *engine) observeMAD(direction string, data []byte, gid wire.GID, lid wire.LID) {
	class := classSA
	if mad.Class(data) == mad.ClassCM {
		class = classCM
	}
	if e.monitors.want(class) {
		e.observe(Record{Class: class, Direction: direction, Summary: mad.Describe(data)},
			capture.End{GID: gid, LID: lid, QPN: wire.ManagementQPN},
			capture.Message{QKey: wire.ManagementQKey, Payload: data})
	}
}

func (e *engine) observeData(direction string, remote capture.End, connected bool, message []byte) {
	m := capture.Message{Connected: connected, Payload: message}
	if e.datagrams.Ready() {
		m.QKey = e.datagrams.QKey()
	}
	e.observe(Record{Class: classData, Direction: direction}, remote, m)
}

func (e *engine) observeSent(lane *outbox.Lane, head, body []byte) {
	if e.monitors.want(classData) {
		remote := capture.End{GID: lane.To.GID, LID: lane.LID, QPN: lane.To.QPN}
		e.observeData(sent, remote, lane.Count == stats.TxRCPackets, slices.Concat(head, body))
	}
}

func (e *engine) observeReceived(p *verbs.Packet) {
	if !e.monitors.want(classData) {
		return
	}
	remote := capture.End{GID: p.Source.GID, LID: p.Source.LID, QPN: p.Source.QPN}
	if _, payload, ok := wire.ParseHeader(p.Data); ok && p.Connected {
		// An RC message names no sender, but the IP packet in it usually does.
		if ip, ok := packet.Trim(payload); ok {
			station, _, _ := e.neighbours.Lookup(packet.Packet{Data: ip}.Src())
			remote = capture.End{GID: station.GID, QPN: station.QPN}
		}
	}
	e.observeData(received, remote, p.Connected, p.Data)
}

// observedAgent shows monitors what an agent sends.
type observedAgent struct {
	verbs.Agent
	engine *engine
}

func (e *engine) openAgent(class uint8) (verbs.Agent, error) {
	agent, err := e.endpoint.OpenAgent(class)
	if err != nil {
		return nil, err
	}
	return observedAgent{agent, e}, nil
}

func (a observedAgent) Send(to verbs.Path, data []byte) error {
	a.engine.observeMAD(sent, data, to.DGID, to.DLID)
	return a.Agent.Send(to, data)
}
