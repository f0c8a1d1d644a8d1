package ipoib

import "ipoibd/internal/link"

// PrivateLink is a link of its own within a partition, for trying a port while
// other interfaces use it. Interfaces on one port whose Config names the same
// PrivateLink hear each other, and neither hear nor are heard by any other. The
// zero value is ready to use.
type PrivateLink = link.Private
