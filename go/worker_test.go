package shardwright_test

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	"shardwright"
	"shardwright/shardwrighttest"
)

func TestAHandOffWaitsForGuardsAndRaisesTheEpoch(t *testing.T) {
	_, m := leased(t, shardwright.MapSpec{Shards: 1})
	var calls journal
	a := start(t, m, calls.config("a"))
	holds(t, a, 1)
	b, guard := start(t, m, calls.config("b")), must(a.Guard("k"))
	before := calls.read()
	must(m.Apply(t.Context(), shardwright.Move(0, "b")))
	holds(t, a, 0)
	if _, err := b.Guard("k"); !errors.Is(err, shardwright.ErrNotServing) || guard.Context().Err() != nil || !guard.Valid() {
		t.Fatal("the shard went while a guard was held")
	}
	calls.note("done")
	guard.Done()
	guard.Done()
	next := must(b.WaitGuard(t.Context(), "k"))
	next.Done()
	calls.becomes(t, append(before, "b prepare 0", "done", "a release 0", "b acquire 0", "a drop 0")...)
	if next.Epoch() <= guard.Epoch() || !errors.Is(context.Cause(guard.Context()), shardwright.ErrReleased) {
		t.Fatal(next.Epoch(), context.Cause(guard.Context()))
	}
	if err := b.Leave(t.Context()); err != nil {
		t.Fatal(err)
	}
	holds(t, a, 1)
	must(m.Apply(t.Context(), shardwright.Leave("a")))
	if <-a.Done(); a.Err() != nil {
		t.Fatal(a.Err())
	}
}

func TestALeaseInDoubtCancelsTheShardAndTheWorkerComesBack(t *testing.T) {
	controller, m := leased(t, shardwright.MapSpec{Shards: 1, Settings: shardwright.Settings{LeaseMillis: 2000}})
	shards := make(chan context.Context, 100)
	worker := start(t, m, shardwright.WorkerConfig{Group: "a", Acquire: func(ctx context.Context, _ shardwright.Order) error {
		shards <- ctx
		return nil
	}})
	shard := <-shards
	controller.Kill()
	<-shard.Done()
	if _, err := worker.Guard("k"); err == nil || worker.Attached() || !errors.Is(context.Cause(shard), shardwright.ErrLeaseLost) {
		t.Fatal(err, context.Cause(shard))
	}
	controller.Restart()
	holds(t, worker, 1)
}

func TestAGuardAllocatesNothing(t *testing.T) {
	controller := shardwrighttest.Start(t)
	for _, spec := range []shardwright.MapSpec{{Name: "numbered", Shards: 4}, {Name: "named", Named: true}} {
		spec.Mode = shardwright.Leased
		m := controller.CreateMap(spec)
		worker := start(t, m, shardwright.WorkerConfig{Group: "a"})
		if spec.Named {
			must(m.Apply(t.Context(), shardwright.AddShards("k", "l", "m", "n")))
		}
		holds(t, worker, 4)
		admitted, key := 0, []string{"k"}
		allocations := testing.AllocsPerRun(100_000, func() {
			if guard, err := worker.Guard(key[0]); err == nil {
				admitted++
				guard.Done()
			}
		})
		if allocations != 0 || admitted == 0 {
			t.Errorf("%s: %v allocations, and %d admitted", spec.Name, allocations, admitted)
		}
	}
}

func TestNamesComeAndGo(t *testing.T) {
	_, m := leased(t, shardwright.MapSpec{Named: true})
	worker, router := start(t, m, shardwright.WorkerConfig{Group: "a"}), must(m.Router(t.Context()))
	defer router.Close()
	must(m.Apply(t.Context(), shardwright.AddShards("acme", "zeta")))
	holds(t, worker, 2)
	must(m.Apply(t.Context(), shardwright.RemoveShards("acme")))
	must(m.Apply(t.Context(), shardwright.AddShards("new")))
	eventually(t, "the new name is served", func() bool {
		guard, err := worker.Guard("new")
		guard.Done()
		route, _ := router.Route("new")
		return err == nil && route.Holder == "a" && len(worker.Held()) == 2
	})
	_, unserved := worker.Guard("acme")
	if _, unknown := router.Route("acme"); unserved == nil || !errors.Is(unknown, shardwright.ErrNotFound) {
		t.Fatal(unserved, unknown)
	}
}

func TestFailuresReportsAndLoadsReachTheStatus(t *testing.T) {
	_, m := leased(t, shardwright.MapSpec{Shards: 1, Settings: shardwright.Settings{LeaseMillis: 3000, Balance: "load", LoadWindowMillis: 1200}})
	var isBroken atomic.Bool
	var work atomic.Uint64
	isBroken.Store(true)
	worker := start(t, m, shardwright.WorkerConfig{
		Group: "a",
		Acquire: func(context.Context, shardwright.Order) error {
			if isBroken.Load() {
				panic("no database")
			}
			return nil
		},
		Report:   func() any { return map[string]int{"queue": 7} },
		WorkDone: func(int) uint64 { return work.Add(1000) },
	})
	until := func(what string, holds func(shardwright.Status) bool) {
		eventually(t, what, func() bool { return holds(must(m.Status(t.Context()))) })
	}
	until("the panic shows", func(s shardwright.Status) bool { return strings.Contains(s.Verdict, "panic: no database") })
	isBroken.Store(false)
	until("it reports", func(s shardwright.Status) bool {
		return s.Healthy && len(s.Groups) == 1 && s.Groups[0].Load > 0 && string(s.Groups[0].Report) == `{"queue":7}`
	})
	worker.SetFailure(0, errors.New("disk full"))
	until("it fails", func(s shardwright.Status) bool {
		return len(s.Failing) == 1 && strings.Contains(s.Failing[0].Error, "disk full")
	})
	worker.SetFailure(0, nil)
	until("it is healthy", func(s shardwright.Status) bool { return s.Healthy })
}

func TestAStandbyFollowsAgainAfterFallingBehindAndStopsBeforeItTakesOver(t *testing.T) {
	one := 1
	_, m := leased(t, shardwright.MapSpec{Shards: 1, Settings: shardwright.Settings{Standbys: &one}})
	var calls journal
	a, router := start(t, m, shardwright.WorkerConfig{Group: "a"}), must(m.Router(t.Context()))
	defer router.Close()
	holds(t, a, 1)
	fallBehind := make(chan error)
	start(t, m, shardwright.WorkerConfig{
		Group: "b", Servers: []string{"b:1"}, Acquire: calls.config("b").Acquire,
		Follow: func(ctx context.Context, order shardwright.Order, caughtUp func()) error {
			calls.note("follow %s", order.Peer)
			defer calls.note("stop")
			caughtUp()
			select {
			case err := <-fallBehind:
				return err
			case <-ctx.Done():
				return nil
			}
		},
	})
	isReady := func() bool { return len(router.Standbys(0)) == 1 && router.Standbys(0)[0].Servers[0] == "b:1" }
	eventually(t, "it is ready", isReady)
	fallBehind <- errors.New("behind")
	calls.becomes(t, "follow a", "stop", "follow a")
	eventually(t, "it is ready again", isReady)
	if err := a.Leave(t.Context()); err != nil {
		t.Fatal(err)
	}
	calls.becomes(t, "follow a", "stop", "follow a", "stop", "b acquire 0")
}

func TestAGrowthEndsTheParentsBeforeAnyChildIsServed(t *testing.T) {
	_, m := leased(t, shardwright.MapSpec{Shards: 2})
	var calls journal
	var parent atomic.Pointer[shardwright.Guard]
	worker := start(t, m, shardwright.WorkerConfig{
		Group: "a",
		Acquire: func(_ context.Context, order shardwright.Order) error {
			if order.Parent != nil {
				calls.note("%d of %d", order.Shard, *order.Parent)
			}
			return nil
		},
		Grow: func(_ context.Context, growth shardwright.Growth) error {
			calls.note("%v after %v", growth, parent.Load().Context().Err())
			return nil
		},
	})
	holds(t, worker, 2)
	// A child gets an epoch of its own only if the controller has heard that its parent was acquired.
	must(m.WaitSettled(t.Context()))
	old := must(worker.Guard("foo"))
	parent.Store(&old)
	must(m.Apply(t.Context(), shardwright.Grow(4)))
	holds(t, worker, 0)
	old.Done()
	holds(t, worker, 4)
	child, lines := must(worker.Guard("foo")), calls.read()
	defer child.Done()
	slices.Sort(lines[1:])
	if fmt.Sprint(lines) != "[{2 4} after context canceled 0 of 0 1 of 0 2 of 1 3 of 1]" || child.Shard() != 2 || child.Epoch() <= old.Epoch() {
		t.Fatal(lines, child.Shard())
	}
}

func TestADurableWorkerResumesOnlyWhatItsDataHas(t *testing.T) {
	t.Parallel()
	m := shardwrighttest.Start(t).CreateMap(shardwright.MapSpec{Name: "d", Shards: 2, Mode: shardwright.Durable})
	first := start(t, m, shardwright.WorkerConfig{Group: "a", Identity: "disk"})
	must(m.Apply(t.Context(), shardwright.Join("a", shardwright.Group{})))
	must(m.WaitSettled(t.Context()))
	epoch := first.Held()[1].Epoch
	if err := first.Leave(t.Context()); !errors.Is(err, shardwright.ErrConflict) {
		t.Fatal("the last group has nobody to hand its data to, but got", err)
	}
	if _, err := m.StartWorker(t.Context(), shardwright.WorkerConfig{Group: "a", Identity: "wiped"}); !errors.Is(err, shardwright.ErrForbidden) {
		t.Fatal(err)
	}
	if _, err := m.StartWorker(t.Context(), shardwright.WorkerConfig{Group: "a", Identity: "disk", Shards: 1}); !errors.Is(err, shardwright.ErrConflict) {
		t.Fatal(err)
	}
	var calls journal
	config := calls.config("a")
	config.Identity = "disk"
	config.Holdings = func(context.Context) (map[int]uint64, error) { return map[int]uint64{1: epoch}, nil }
	second := start(t, m, config)
	if holds(t, second, 1); second.Held()[1].Epoch != epoch || len(calls.read()) != 0 {
		t.Fatal(second.Held(), calls.read())
	}
}

func TestADurableWorkerThatHasNotAttachedDoesNotClaimToHaveLeft(t *testing.T) {
	t.Parallel()
	m := shardwrighttest.Start(t).CreateMap(shardwright.MapSpec{Name: "d", Shards: 2, Mode: shardwright.Durable})
	unreadable := func(context.Context) (map[int]uint64, error) { return nil, errors.New("no disk") }
	worker := start(t, m, shardwright.WorkerConfig{Group: "a", Holdings: unreadable})
	ctx, cancel := context.WithTimeout(t.Context(), time.Second)
	defer cancel()
	if err := worker.Leave(ctx); !errors.Is(err, context.DeadlineExceeded) {
		t.Fatal(err)
	}
}
