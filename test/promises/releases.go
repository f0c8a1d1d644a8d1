// Package promises holds today's tree against the project's releases, which it
// builds from git history. Whatever worked with a release must go on working.
//
// The tests here need no daemon: they compare the Go API, the commands and their
// flags, and the reading of tunable files. Those that run a release's daemon beside
// today's are test/netns/promises_*_test.go. `scripts/test.sh netns` runs both.
package promises

import (
	"bytes"
	"errors"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"testing"
)

// Releases lists the commit or tag of each release. A new one needs only its line.
var Releases = []Release{
	"6238325",
}

// Release is a name that git resolves to a commit.
type Release string

// ErrNoHistory is wrapped by errors when git cannot find a release, as in a tarball.
var ErrNoHistory = errors.New("the git history is missing")

// Each runs a subtest for every release, beside other tests.
func Each(t *testing.T, test func(*testing.T, Release)) {
	t.Parallel()
	for _, release := range Releases {
		t.Run(string(release), func(t *testing.T) {
			t.Parallel()
			test(t, release)
		})
	}
}

// Must ends a test on an error. Missing history is no fault of the tree, so that skips.
func Must(t *testing.T, err error) {
	t.Helper()
	if errors.Is(err, ErrNoHistory) {
		t.Skip("NOT RUN:", err)
	}
	if err != nil {
		t.Fatal(err)
	}
}

// Source returns a folder with the release's files, from the history of a tree.
// It is kept in the user's cache, since Go reuses a build only from the same path.
func (r Release) Source(tree string) (string, error) {
	commit, err := run(tree, "git", "rev-parse", "--verify", string(r)+"^{commit}")
	if err != nil {
		return "", fmt.Errorf("nothing was held against release %s, because %w: use a full clone (%w)", r, ErrNoHistory, err)
	}
	cache, err := os.UserCacheDir()
	if err != nil {
		return "", err
	}
	source := filepath.Join(cache, "ipoibd", "releases", commit)
	if _, err := os.Stat(source); err == nil {
		return source, nil
	}
	return source, unpack(tree, commit, source)
}

// unpack makes the folder appear whole, as other tests may be doing the same.
func unpack(tree, commit, folder string) error {
	if err := os.MkdirAll(filepath.Dir(folder), 0o755); err != nil {
		return err
	}
	scratch, err := os.MkdirTemp(filepath.Dir(folder), "unpacking-")
	if err != nil {
		return err
	}
	defer os.RemoveAll(scratch)
	archive := filepath.Join(scratch, "release.tar")
	if _, err := run(tree, "git", "archive", "--prefix=source/", "--output", archive, commit); err != nil {
		return err
	}
	if _, err := run(scratch, "tar", "-xf", archive); err != nil {
		return err
	}
	if err := os.Rename(filepath.Join(scratch, "source"), folder); !errors.Is(err, os.ErrExist) {
		return err
	}
	return nil
}

// Programs is a folder with what Build made of one release.
type Programs string

// In returns where the release's programs are, in a folder of all releases'.
func (r Release) In(folder string) Programs { return Programs(filepath.Join(folder, string(r))) }

// Daemon is the release's ipoibd.
func (p Programs) Daemon() string { return p.Released("ipoibd") }

// Released is one of the release's examples, built with the release's packages.
func (p Programs) Released(name string) string { return filepath.Join(string(p), "released", name) }

// Rebuilt is one of the release's examples, built with today's packages.
func (p Programs) Rebuilt(name string) string { return filepath.Join(string(p), "rebuilt", name) }

// Build makes the release's programs, from the history and the packages of a tree.
func (r Release) Build(tree string, into Programs) error {
	source, err := r.Source(tree)
	if err != nil {
		return err
	}
	if _, err := run(source, "go", "build", "-buildvcs=false", "-o", into.Released("")+"/", "./cmd/ipoibd", "./examples/..."); err != nil {
		return err
	}
	examples, err := filepath.Glob(into.Released("*"))
	if err != nil {
		return err
	}
	for _, example := range examples {
		if example == into.Daemon() {
			continue
		}
		name := filepath.Base(example)
		files, err := filepath.Glob(filepath.Join(source, "examples", name, "*.go"))
		if err != nil {
			return err
		}
		// Files that are named one by one take their imports from the current module.
		if _, err := run(tree, "go", append([]string{"build", "-o", into.Rebuilt(name)}, files...)...); err != nil {
			return fmt.Errorf("release %s's example %s no longer builds: %w", r, name, err)
		}
	}
	return nil
}

// run returns what a program printed, or an error with its complaint.
func run(folder, program string, args ...string) (string, error) {
	cmd := exec.Command(program, args...)
	cmd.Dir, cmd.Env = folder, append(os.Environ(), "CGO_ENABLED=0")
	output, err := cmd.Output()
	if exit, ok := errors.AsType[*exec.ExitError](err); ok {
		err = fmt.Errorf("%v: %w: %s", cmd, err, bytes.TrimSpace(exit.Stderr))
	}
	return string(bytes.TrimSpace(output)), err
}
