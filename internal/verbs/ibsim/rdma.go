package ibsim

import "ipoibd/internal/verbs"

// rdmaConn implements verbs.RDMAConn.
type rdmaConn struct {
	*conn
	embedded verbs.RDMAConn
}

func (e *endpoint) NewRDMAConn(size int) (verbs.RDMAConn, error) {
	embedded, err := e.Endpoint.NewRDMAConn(size)
	if err != nil {
		return nil, err
	}
	c := &rdmaConn{&conn{Conn: embedded, e: e}, embedded}
	c.public, e.conns[c.QPN()] = c, c.conn
	return c, nil
}

func (c *rdmaConn) Memory() []byte       { return c.embedded.Memory() }
func (c *rdmaConn) Region() verbs.Region { return c.embedded.Region() }

func (c *rdmaConn) Write(offset int, to verbs.Region) bool  { return c.embedded.Write(offset, to) }
func (c *rdmaConn) Read(offset int, from verbs.Region) bool { return c.embedded.Read(offset, from) }
