package netns

import (
	"fmt"
	"os"
	"path/filepath"
	"sync"
	"testing"
	"time"

	"ipoibd/ipoib"
	"ipoibd/test/promises"
	"ipoibd/test/stream"
)

// The tests in the files named promises_* run each release beside today's tree. The
// topology is twoHosts throughout.

// releasesVariable names the folder that test/promises/cmd/build-releases filled.
const releasesVariable = "IPOIBD_RELEASES"

// releaseBuilds builds a release once, when a test first asks for it.
var releaseBuilds = func() map[promises.Release]func() error {
	builds := map[promises.Release]func() error{}
	for _, release := range promises.Releases {
		builds[release] = sync.OnceValue(func() error { return release.Build(moduleRoot, release.In(ownReleases())) })
	}
	return builds
}()

func ownReleases() string { return filepath.Join(os.TempDir(), "releases") }

func programsOf(t *testing.T, release promises.Release) promises.Programs {
	t.Helper()
	needSandbox(t)
	folder := os.Getenv(releasesVariable)
	if folder == "" {
		promises.Must(t, releaseBuilds[release]())
		return release.In(ownReleases())
	}
	programs := release.In(folder)
	if _, err := os.Stat(programs.Daemon()); err != nil {
		promises.Must(t, fmt.Errorf("release %s was not built, as %w", release, promises.ErrNoHistory))
	}
	return programs
}

// upWith starts a daemon from a binary that also serves as the host's ipoibd command.
func (h *host) upWith(binary string) {
	h.t.Helper()
	h.command = binary
	h.serve(binary, "ib0", h.usualOptions()).ready()
}

func TestPromisedTrafficBetweenReleases(t *testing.T) {
	promises.Each(t, func(t *testing.T, release promises.Release) {
		old := programsOf(t, release).Daemon()
		for _, u := range []underlay{jumbo, {mtu: 1500, ipv6: true}} {
			a, b := twoHosts(t, u)
			a.upWith(old)
			b.up()
			a.routeGroups()
			b.routeGroups()
			for _, modes := range [][2]ipoib.Mode{{datagram, datagram}, {datagram, connected}, {connected, connected}, {connected, datagram}} {
				t.Logf("%v: the release in %s mode, and today's daemon in %s mode", u, modes[0], modes[1])
				a.setMode(modes[0])
				b.setMode(modes[1])
				checkSending(a, b, modes[0], u)
				checkSending(b, a, modes[1], u)
				exchangeBulk(a, b)
			}
			for family := range groups {
				a.startGroupFlow(few(8000), family, b).arrivesPerfectly()
				b.startGroupFlow(few(8000), family, a).arrivesPerfectly()
			}
			if !a.peer(b.ip4).Ipoibd || !b.peer(a.ip4).Ipoibd {
				t.Errorf("the daemons do not know each other for ipoibd: %+v and %+v", a.peer(b.ip4), b.peer(a.ip4))
			}
		}
	})
}

// As with TestAHundredSwitchesLoseNothing, the test has the machine to itself.
func TestPromisedSwitchesBetweenReleasesLoseNothing(t *testing.T) {
	const (
		switches = 20 // of the one host, of the other, and of both at once
		dwell    = 15 * time.Millisecond
		tcpRate  = 4 << 20
	)
	small, large := stream.Spec{Size: 1200, Rate: 1000}, stream.Spec{Size: 30000, Rate: 100}
	for _, release := range promises.Releases {
		t.Run(string(release), func(t *testing.T) {
			old := programsOf(t, release).Daemon()
			a, b := twoHosts(t, jumbo)
			a.upWith(old)
			b.upAtFullSpeed()
			a.ping(b.ip4)
			b.ping(a.ip6)

			flows := []*flow{
				a.startFlow(small, b.ip4, b), a.startFlow(large, b.ip6, b),
				b.startFlow(small, a.ip6, a), b.startFlow(large, a.ip4, a),
			}
			transfers := []*transfer{a.startTransfer(b, b.ip4, 0, tcpRate), b.startTransfer(a, a.ip6, 0, tcpRate)}
			for _, hosts := range [][]*host{{a}, {b}, {a, b}} {
				for i := range switches {
					time.Sleep(dwell)
					switchTogether(hosts, []ipoib.Mode{connected, datagram}[i%2])
				}
			}
			for _, f := range flows {
				f.arrivesPerfectly()
			}
			for _, x := range transfers {
				x.arrivesWhole()
			}
			for _, h := range []*host{a, b} {
				// A fence that times out would mean that the other did not understand its marker.
				if c := h.status().Counters; c["connections_opened"] != switches || c["tx_rc_packets"] < switches || h.counter("fence_timeouts") > 0 {
					t.Errorf("%s did not move its traffic cleanly on every switch: %v", h.name, c)
				}
			}
		})
	}
}

func TestPromisedExamplesStillRun(t *testing.T) {
	promises.Each(t, func(t *testing.T, release promises.Release) {
		programs := programsOf(t, release)
		a, b := twoHosts(t, jumbo)
		a.mentions(a.run(verbatim(programs.Rebuilt("embed")), "-underlay eth0"),
			"ib0 is up", fmt.Sprint("connected mode, MTU ", connectedMTU), fmt.Sprint("datagram mode, MTU ", jumboUDMTU))

		// A program carries the client that it was built with, and meets either daemon.
		a.upWith(programs.Daemon())
		b.up()
		for _, pair := range [][2]*host{{a, b}, {b, a}} {
			far := pair[1].status()
			for _, resolve := range []string{programs.Released("resolve"), programs.Rebuilt("resolve")} {
				pair[0].mentions(pair[0].run(verbatim(resolve), pair[1].ip4), far.Port.GID, fmt.Sprintf("%#x", far.QPN))
			}
		}
	})
}
