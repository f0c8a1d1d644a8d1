// Package lab runs Go tests inside a virtual machine, beside Linux's own RDMA
// stack and OpenSM. See README.md.
package lab

import (
	"bytes"
	"cmp"
	"flag"
	"fmt"
	"io"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"runtime"
	"strconv"
	"strings"
	"sync"
	"syscall"
	"testing"
	"time"

	"ipoibd/internal/nstest"
)

// sharedVariable names the shared folder, and is set only in a guest.
const sharedVariable = "IPOIBD_LAB_SHARED"

// Guest describes a virtual machine.
type Guest struct {
	// Options are those of `iblab run`, such as "--fabric ib --no-cm 3".
	Options string
	// Partitions is the text of OpenSM's partition file, if not the default.
	Partitions string
	// Daemon puts ipoibd on the guest's PATH.
	Daemon bool
	// Timeout bounds the whole run. Zero means five minutes.
	Timeout time.Duration
}

// InGuest tells the two runs of a test function apart. What it does outside
// Run's body, it does first on the host and then again in the guest.
func InGuest() bool { return os.Getenv(sharedVariable) != "" }

// Run boots a fresh guest, runs the calling test in it, and there calls body.
// The guest's output is streamed, and its verdict becomes the test's. Call Run
// at most once in a test or subtest. It returns a folder that lasts as long as
// the test, and that was the body's working directory.
func (g Guest) Run(t *testing.T, body func(t *testing.T)) (shared string) {
	t.Helper()
	if InGuest() {
		body(t)
		return os.Getenv(sharedVariable)
	}
	if reason := obstacle(); reason != "" {
		nstest.Unavailable(t, "the lab cannot run here: %s", reason)
	}
	shared = t.TempDir()
	var output bytes.Buffer
	guest := g.command(t, shared)
	guest.Stdout = io.MultiWriter(&output, t.Output())
	guest.Stderr = guest.Stdout
	if err := guest.Run(); err != nil {
		t.Fatalf("the guest failed: %v", err)
	}
	switch text := output.String(); {
	case strings.Contains(text, "--- SKIP: "+t.Name()+" ("):
		nstest.Unavailable(t, "the guest skipped the test")
	case !strings.Contains(text, "--- PASS: "+t.Name()+" ("):
		t.Fatal("the guest did not run the test")
	}
	return shared
}

func (g Guest) command(t *testing.T, shared string) *exec.Cmd {
	t.Helper()
	timeout := cmp.Or(g.Timeout, 5*time.Minute)
	args := append([]string{"run"}, strings.Fields(g.Options)...)
	// The test's own limit comes first, because that one prints the stacks.
	const bootAllowance = 60
	args = append(args, "--timeout", strconv.Itoa(int(timeout.Seconds())+bootAllowance),
		"--env", sharedVariable+"="+shared, "--env", "CI="+os.Getenv("CI"),
		"--env", "PATH="+binaries+":/usr/sbin:/usr/bin:/sbin:/bin:/run/iblab/job/bin")
	if g.Partitions != "" {
		file := filepath.Join(shared, "partitions.conf")
		if err := os.WriteFile(file, []byte(g.Partitions), 0o644); err != nil {
			t.Fatal(err)
		}
		args = append(args, "--partitions", file)
	}
	err := buildTests()
	if err == nil && g.Daemon {
		err = buildDaemon()
	}
	if err != nil {
		t.Fatal(err)
	}
	args = append(args, "--", "lab.test", "-test.v", "-test.timeout", timeout.String(), "-test.run", selection(t))
	script, err := filepath.Abs("iblab")
	if err != nil {
		t.Fatal(err)
	}
	guest := exec.Command(script, args...)
	guest.Dir = shared
	guest.SysProcAttr = &syscall.SysProcAttr{Pdeathsig: syscall.SIGTERM}
	return guest
}

// selection matches t alone, and below it whatever the user's -run selects.
func selection(t *testing.T) string {
	levels := strings.Split(t.Name(), "/")
	for i, name := range levels {
		levels[i] = "^" + regexp.QuoteMeta(name) + "$"
	}
	if asked := strings.Split(flag.Lookup("test.run").Value.String(), "/"); len(asked) > len(levels) {
		levels = append(levels, asked[len(levels):]...)
	}
	return strings.Join(levels, "/")
}

// obstacle says why this machine cannot run the lab, or "".
func obstacle() string {
	release, _ := os.ReadFile("/etc/os-release")
	switch {
	case runtime.GOARCH != "amd64":
		return "it needs x86-64"
	case !bytes.Contains(release, []byte("\nID=debian\n")) || !bytes.Contains(release, []byte(`VERSION_ID="12"`)):
		return "it needs Debian 12"
	case os.Geteuid() != 0:
		return "it needs root"
	}
	return ""
}

// binaries is the folder of what has been built for the guests.
var binaries string

// The guests get what users get: no cgo, and so no race detector either.
var (
	buildTests  = builder("lab.test", ".", "test", "-c", "-tags", "lab")
	buildDaemon = builder("ipoibd", "ipoibd/cmd/ipoibd", "build")
)

func builder(name, source string, verb ...string) func() error {
	return sync.OnceValue(func() error {
		build := exec.Command("go", append(verb, "-buildvcs=false", "-o", filepath.Join(binaries, name), source)...)
		build.Env = append(os.Environ(), "CGO_ENABLED=0")
		if output, err := build.CombinedOutput(); err != nil {
			return fmt.Errorf("cannot build %s: %w\n%s", name, err, output)
		}
		return nil
	})
}

// Main is the package's TestMain.
func Main(m *testing.M) int {
	if InGuest() {
		return m.Run()
	}
	var err error
	if binaries, err = os.MkdirTemp("", "ipoibd-lab-"); err != nil {
		fmt.Fprintln(os.Stderr, err)
		return 1
	}
	defer os.RemoveAll(binaries)
	return m.Run()
}

// Shell runs a script in the guest and returns its output. The test fails if any
// command does.
func Shell(t testing.TB, format string, args ...any) string {
	t.Helper()
	script := fmt.Sprintf(format, args...)
	if !InGuest() {
		t.Fatalf("%q is meant for the guest, not the host", script)
	}
	shell := exec.Command("bash", "-eo", "pipefail", "-c", script)
	// What the script leaves running may keep its output open.
	output, err := os.CreateTemp("/dev/shm", "shell")
	if err != nil {
		t.Fatal(err)
	}
	defer os.Remove(output.Name())
	defer output.Close()
	shell.Stdout, shell.Stderr = output, output
	err = shell.Run()
	text, _ := os.ReadFile(output.Name())
	if err != nil {
		t.Fatalf("%s: %v\n%s", script, err, text)
	}
	return strings.TrimSpace(string(text))
}
