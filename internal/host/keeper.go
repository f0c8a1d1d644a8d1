package host

import "time"

// Keeper is a Side that knows more than the kernel can tell its successor in a restart.
type Keeper interface {
	// Remember runs while the loop stands still.
	Remember() []byte
	// Recall runs after SetPolicy, and before the first turn.
	Recall(memory []byte, now time.Time) error
}
