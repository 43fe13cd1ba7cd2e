// Package shardwrighttest starts a real controller for your own tests.
package shardwrighttest

import (
	"bufio"
	"cmp"
	"encoding/json"
	"os"
	"os/exec"
	"slices"
	"strings"
	"testing"

	"shardwright"
)

// Controller is one node on loopback.
type Controller struct {
	Endpoint string // Its HOST:PORT.
	Client   *shardwright.Client

	t         testing.TB
	directory string
	flags     []string
	process   *exec.Cmd
}

// Start runs $SHARDWRIGHT_BINARY, or else shardwright on the PATH, with any further flags. When the test ends, the
// controller is killed and its data deleted.
func Start(t testing.TB, flags ...string) *Controller {
	t.Helper()
	c := &Controller{Endpoint: "127.0.0.1:0", t: t, directory: t.TempDir(), flags: flags}
	t.Cleanup(c.Kill)
	c.Restart()
	var err error
	if c.Client, err = shardwright.NewClient(shardwright.ClientConfig{Endpoints: []string{c.Endpoint}}); err != nil {
		t.Fatal(err)
	}
	return c
}

// CreateMap creates a map, or fails the test.
func (c *Controller) CreateMap(spec shardwright.MapSpec) *shardwright.Map {
	c.t.Helper()
	m, err := c.Client.CreateMap(c.t.Context(), spec)
	if err != nil {
		c.t.Fatal(err)
	}
	return m
}

// Kill stops the controller as a crash would.
func (c *Controller) Kill() {
	if c.process != nil {
		_ = c.process.Process.Kill()
		_ = c.process.Wait()
		c.process = nil
	}
}

// Restart kills the controller if it runs, and starts it on the same data and address.
func (c *Controller) Restart() {
	c.t.Helper()
	c.Kill()
	flags := append([]string{"controller", "--json", "--listen", c.Endpoint, "--data-dir", c.directory}, c.flags...)
	process := exec.Command(cmp.Or(os.Getenv("SHARDWRIGHT_BINARY"), "shardwright"), flags...)
	process.Env = slices.DeleteFunc(os.Environ(), func(it string) bool { return strings.HasPrefix(it, "SHARDWRIGHT_") })
	log, err := process.StderrPipe()
	if err == nil {
		err = process.Start()
	}
	if err != nil {
		c.t.Fatalf("cannot start a controller: %v; install shardwright, or set SHARDWRIGHT_BINARY", err)
	}
	c.process = process
	// A controller never waits for its log to be read, so the rest can stay in the pipe.
	var said []string
	for lines := bufio.NewScanner(log); lines.Scan(); said = append(said, lines.Text()) {
		var line struct{ Fields struct{ Address string } }
		if json.Unmarshal(lines.Bytes(), &line) == nil && line.Fields.Address != "" {
			c.Endpoint = line.Fields.Address
			return
		}
	}
	c.t.Fatalf("the controller did not start: %s", strings.Join(said, "\n"))
}
