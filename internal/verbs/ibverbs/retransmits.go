package ibverbs

// Retransmits is 0, because an adapter counts them only for a whole port.
func (c *conn) Retransmits() uint64 { return 0 }
