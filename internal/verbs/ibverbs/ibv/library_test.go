package ibv

import (
	"testing"
	"unsafe"

	"github.com/ebitengine/purego"
	"golang.org/x/sys/unix"
)

// Go keeps an environment of its own, so this asks C's.
func TestTheLibraryMayDestroyAfterRemoval(t *testing.T) {
	if err := load(); err != nil {
		t.Skip(err)
	}
	address, err := purego.Dlsym(purego.RTLD_DEFAULT, "getenv")
	if err != nil {
		t.Fatal(err)
	}
	getenv, name := function{address: address}, []byte("RDMAV_ALLOW_DISASSOC_DESTROY\x00")
	value, _ := getenv.call(uintptr(unsafe.Pointer(&name[0])))
	if got := unix.BytePtrToString(at[byte](value)); got != "1" {
		t.Errorf("C sees %q", got)
	}
}
