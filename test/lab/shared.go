package lab

import (
	"bytes"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"os"
	"os/exec"
	"path/filepath"
	"runtime"
	"strconv"
	"strings"
	"sync"
	"syscall"
	"testing"
	"time"
)

// SharedSubnet is an InfiniBand subnet with two adapters of each kind:
//
//	iblab0, iblab1  Linux's IPoIB (ib0 and ib1) and ib_cm; OpenSM runs on iblab0
//	iblab2, iblab3  ib_cm only
//	iblab4, iblab5  neither, so that a daemon can set cm.qp1
//
// All are in the default partition, in 0x8002, and in 0x800a, whose MTU is 4096.
var SharedSubnet = &SharedGuest{guest: Guest{
	Options: "--fabric ib --hcas 6 --no-ipoib 2,3 --no-cm 4,5 --packages nfs-kernel-server",
	Partitions: "Default=0x7fff, ipoib : ALL=full;\n" +
		"Second=0x0002, ipoib : ALL=full;\n" +
		"Large=0x000a, ipoib, mtu=5 : ALL=full;\n",
}}

// SharedRoCE has rxe0 and rxe1 on the two ends of a veth pair.
var SharedRoCE = &SharedGuest{guest: Guest{Options: "--fabric roce"}}

// The host gives a shared guest its nth job in the folder named n, as these files.
const (
	commandFile = "job.command" // by the host: an argument on each line
	outputFile  = "job.output"
	failureFile = "job.failure" // by the guest, last: empty after a success

	serveArgument = "serve-jobs"
	pollInterval  = 100 * time.Millisecond
	// sharedLimit is a last resort, as a shared guest ends with the test binary.
	sharedLimit = 24 * time.Hour
)

// SharedGuest boots when a test first needs it, and then runs one test at a time.
type SharedGuest struct {
	guest Guest

	mu      sync.Mutex
	running *jobQueue
}

// Run is [Guest.Run] without the boot.
func (s *SharedGuest) Run(t *testing.T, body func(t *testing.T)) (shared string) {
	t.Helper()
	return runTest(t, body, s.execute)
}

func (s *SharedGuest) execute(_ testing.TB, output io.Writer, command []string) (folder string, err error) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.running == nil {
		if s.running, err = boot(s.guest); err != nil {
			return "", err
		}
	}
	if folder, err = s.running.run(output, command); err != nil {
		s.stop() // Nobody knows what state it is in.
	}
	return folder, err
}

func (s *SharedGuest) stop() {
	if s.running != nil {
		_ = s.running.iblab.Process.Signal(syscall.SIGTERM) // It may have ended.
		<-s.running.ended
		s.running = nil
	}
}

// jobQueue is the host's end of a guest that runs serve.
type jobQueue struct {
	iblab *exec.Cmd
	jobs  int
	ended chan struct{}
	log   bytes.Buffer // iblab's own output, to be read once it has ended
}

func boot(g Guest) (*jobQueue, error) {
	folder, err := os.MkdirTemp(binaries, "guest-")
	if err != nil {
		return nil, err
	}
	q := &jobQueue{ended: make(chan struct{})}
	if q.iblab, err = g.command(folder, sharedLimit, []string{"lab.test", serveArgument}); err != nil {
		return nil, err
	}
	q.iblab.Stdout, q.iblab.Stderr = &q.log, &q.log
	started := make(chan error)
	go func() {
		defer close(q.ended)
		// Pdeathsig follows the thread that started the child, and tests end threads.
		runtime.LockOSThread()
		started <- q.iblab.Start()
		_ = q.iblab.Wait() // How it ended is in ProcessState.
	}()
	if err := <-started; err != nil {
		return nil, err
	}
	return q, nil
}

// run submits a job, and copies its output until it ends.
func (q *jobQueue) run(output io.Writer, command []string) (string, error) {
	q.jobs++
	folder := filepath.Join(q.iblab.Dir, strconv.Itoa(q.jobs))
	if err := os.Mkdir(folder, 0o755); err != nil {
		return "", err
	}
	printed, err := os.Create(filepath.Join(folder, outputFile))
	if err != nil {
		return "", err
	}
	defer printed.Close()
	if err := publish(filepath.Join(folder, commandFile), strings.Join(command, "\n")); err != nil {
		return "", err
	}
	for limit := time.After(testLimit + bootAllowance); ; {
		select {
		case <-time.After(pollInterval):
		case <-limit:
			return "", errors.New("it hangs")
		case <-q.ended:
			return "", fmt.Errorf("%v\n%s", q.iblab.ProcessState, &q.log)
		}
		failure, unfinished := os.ReadFile(filepath.Join(folder, failureFile))
		if _, err := io.Copy(output, printed); err != nil {
			return "", err
		}
		if len(failure) > 0 {
			return "", errors.New(string(failure))
		}
		if unfinished == nil {
			return folder, nil
		}
	}
}

// publish makes a file appear whole to the other side.
func publish(path, text string) error {
	if err := os.WriteFile(path+".part", []byte(text), 0o644); err != nil {
		return err
	}
	return os.Rename(path+".part", path)
}

// serve runs in the guest, and takes jobs until the host stops it.
func serve() error {
	for n := 1; ; n++ {
		folder := filepath.Join(os.Getenv(sharedVariable), strconv.Itoa(n))
		command, err := os.ReadFile(filepath.Join(folder, commandFile))
		for errors.Is(err, fs.ErrNotExist) {
			time.Sleep(pollInterval)
			command, err = os.ReadFile(filepath.Join(folder, commandFile))
		}
		if err == nil && n > 1 {
			err = runJob(folder, "/run/iblab/job/main", "reset")
		}
		if err == nil {
			err = runJob(folder, strings.Split(string(command), "\n")...)
		}
		failure := ""
		if err != nil {
			failure = err.Error()
		}
		if err := publish(filepath.Join(folder, failureFile), failure); err != nil {
			return err
		}
	}
}

func runJob(folder string, command ...string) error {
	output, err := os.OpenFile(filepath.Join(folder, outputFile), os.O_WRONLY|os.O_APPEND, 0)
	if err != nil {
		return err
	}
	defer output.Close()
	job := exec.Command(command[0], command[1:]...)
	job.Dir, job.Env = folder, append(os.Environ(), sharedVariable+"="+folder)
	job.Stdout, job.Stderr = output, output
	return job.Run()
}
