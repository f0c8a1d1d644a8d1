package promises

import (
	"encoding/json"
	"os"
	"path/filepath"
	"regexp"
	"strings"
	"testing"
	"unicode/utf16"
)

// command builds a tree's ipoibd, and returns a function that runs it.
func command(t *testing.T, tree string) func(args ...string) string {
	binary := filepath.Join(t.TempDir(), "ipoibd")
	_, err := run(tree, "go", "build", "-buildvcs=false", "-o", binary, "./cmd/ipoibd")
	Must(t, err)
	return func(args ...string) string {
		t.Helper()
		output, err := run("", binary, args...)
		Must(t, err)
		return output
	}
}

func TestCommandsAndFlagsStay(t *testing.T) {
	listed := regexp.MustCompile(`(?m)^   ([a-z]+)  +\S`)
	// An option's line starts "--write FILE, -w FILE", and two spaces end that.
	option := regexp.MustCompile(`(?m)^ +(-\S+(?: \S+)*)`)
	flag := regexp.MustCompile(`(--?[\w-]+)( \w)?`)
	stillHold(t, func(t *testing.T, tree string) facts {
		ipoibd, found := command(t, tree), facts{}
		for _, name := range listed.FindAllStringSubmatch(ipoibd("--help"), -1) {
			_, options, _ := strings.Cut(ipoibd(name[1], "--help"), "\nOptions:")
			if !option.MatchString(options) {
				t.Errorf("cannot read the options of %s", name[1])
			}
			for _, line := range option.FindAllString(options, -1) {
				for _, match := range flag.FindAllStringSubmatch(line, -1) {
					found.add("ipoibd %s has %s (takes a value: %v)", name[1], match[1], match[2] != "")
				}
			}
		}
		return found
	})
}

// dialects has each way of writing a setting that docs/tunables.md allows.
const dialects = `# A comment
; Another
net.ipoib.default.mode = connected
net.ipoib.ib0.device   = mlx5_0:1
net.ipoib.ib0.address  = 10.0.0.1/24, fd00::1/64
net.ipoib.ib1.mode="datagram"    # as on FreeBSD
-net.ipoib.ib0.key_of_no_release = 1
net.ipoib.ib0/8001.mtu = 2000
net/ipoib/ib0.8002/mtu = 2001
net.ipoib.ib0.8003.mtu = 2002
net.ipoib.ib*.cm.accept = off
net.ipoib.ib2.pkey = 0x8001
net.ipoib.ib2.peer_queue_bytes = 256K
net.ipoib.ib2.cm.idle_timeout = 90
net.ipoib.ib2.neigh.stale_time = 1h
net.ipoib.ib2.soft.peers = 192.0.2.1 192.0.2.2
net.ipoib.ib2.soft.allow = 198.51.100.0/24
net.ipoib.ib2.metrics.listen = :9791
`

func littleEndianUTF16(text string) (encoded []byte) {
	for _, unit := range utf16.Encode([]rune(text)) {
		encoded = append(encoded, byte(unit), byte(unit>>8))
	}
	return encoded
}

func TestSavedFilesMeanTheSame(t *testing.T) {
	windows := "\ufeff" + strings.ReplaceAll(dialects, "\n", "\r\n")
	stillHold(t, func(t *testing.T, tree string) facts {
		// The sample file sets every key to its default, in comments.
		sample, err := os.ReadFile(filepath.Join(tree, "packaging/ipoibd.conf"))
		Must(t, err)
		ipoibd, found := command(t, tree), facts{}
		for title, text := range map[string][]byte{
			"the sample":     []byte(strings.ReplaceAll(string(sample), "\n#net.", "\nnet.")),
			"a plain file":   []byte(dialects),
			"a Windows file": []byte(windows),
			"a UTF-16 file":  littleEndianUTF16(windows),
		} {
			file := filepath.Join(t.TempDir(), "ipoibd.conf")
			Must(t, os.WriteFile(file, text, 0o600))
			var settings map[string]string
			Must(t, json.Unmarshal([]byte(ipoibd("sysctl", "--check", "--json", file)), &settings))
			if len(settings) == 0 {
				t.Errorf("%s sets nothing", title)
			}
			for key, value := range settings {
				found.add("%s sets %s to %q", title, key, value)
			}
		}
		return found
	})
}
