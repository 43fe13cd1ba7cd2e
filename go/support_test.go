package shardwright_test

import (
	"context"
	"fmt"
	"slices"
	"sync"
	"testing"
	"time"

	"shardwright"
	"shardwright/shardwrighttest"
)

// must fails the whole run, which is enough where an error can only be a bug.
func must[T any](value T, err error) T {
	if err != nil {
		panic(err)
	}
	return value
}

func eventually(t *testing.T, what string, holds func() bool) {
	t.Helper()
	for deadline := time.Now().Add(2 * time.Minute); !holds(); time.Sleep(10 * time.Millisecond) {
		if time.Now().After(deadline) {
			t.Fatal("gave up waiting until", what)
		}
	}
}

func leased(t *testing.T, spec shardwright.MapSpec) (*shardwrighttest.Controller, *shardwright.Map) {
	t.Parallel()
	controller := shardwrighttest.Start(t)
	spec.Name, spec.Mode = "m", shardwright.Leased
	return controller, controller.CreateMap(spec)
}

func start(t *testing.T, m *shardwright.Map, config shardwright.WorkerConfig) *shardwright.Worker {
	worker := must(m.StartWorker(t.Context(), config))
	t.Cleanup(func() { _ = worker.Restart() })
	return worker
}

func holds(t *testing.T, worker *shardwright.Worker, count int) {
	t.Helper()
	eventually(t, fmt.Sprint("a worker holds ", count), func() bool { return len(worker.Held()) == count })
}

// journal records the calls of several workers, in order.
type journal struct {
	sync.Mutex
	lines []string
}

func (j *journal) note(format string, args ...any) {
	j.Lock()
	defer j.Unlock()
	j.lines = append(j.lines, fmt.Sprintf(format, args...))
}

func (j *journal) read() []string {
	j.Lock()
	defer j.Unlock()
	return slices.Clone(j.lines)
}

func (j *journal) config(group string) shardwright.WorkerConfig {
	step := func(_ context.Context, order shardwright.Order) error {
		j.note("%s %s %d", group, order.Step, order.Shard)
		return nil
	}
	return shardwright.WorkerConfig{Group: group, Acquire: step, Release: step, Prepare: step, Drop: step}
}

func (j *journal) becomes(t *testing.T, lines ...string) {
	t.Helper()
	eventually(t, "the journal is long enough", func() bool { return len(j.read()) >= len(lines) })
	if got := j.read(); !slices.Equal(got, lines) {
		t.Fatalf("the calls were %q, not %q", got, lines)
	}
}
