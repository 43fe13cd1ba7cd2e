package shardwright

import (
	"context"
	"hash/maphash"
	"math"
	"slices"
	"sync/atomic"
	"time"
)

// lease is one incarnation's right to serve. An incarnation is one attachment of this process to its group.
type lease struct {
	validUntil atomic.Int64 // An uptime.
	ctx        context.Context
	cancel     context.CancelCauseFunc
}

// renew applies the clock rule. The spare tenth covers clocks that run at different rates.
func (l *lease) renew(sent, length time.Duration, isTimed bool) {
	until := int64(math.MaxInt64)
	if isTimed {
		until = int64(sent + length*9/10)
	}
	// One that has run out stays so, because its shards' contexts are about to be cancelled.
	if old := l.validUntil.Load(); old == 0 || int64(uptime()) < old {
		l.validUntil.CompareAndSwap(old, until)
	}
}

func (l *lease) left() time.Duration { return time.Duration(l.validUntil.Load()) - uptime() }

func (l *lease) end(cause error) {
	l.validUntil.Store(-1)
	l.cancel(cause)
}

// gate admits requests to one shard at one epoch, and counts them, so that a release can wait for them.
type gate struct {
	order    Order
	lease    *lease
	ctx      context.Context
	cancel   context.CancelCauseFunc
	isOpen   atomic.Bool
	guards   atomic.Int64
	requests atomic.Uint64
}

// gates finds the gate of a key with no lock. A growth replaces the whole table, so no request can mix two counts.
type gates struct {
	numbered []atomic.Pointer[gate]    // By shard. Nil in a named map.
	named    []atomic.Pointer[[]*gate] // By the hash of a name. A bucket is replaced, and never changed.
}

var nameSeed = maphash.MakeSeed()

// newGates takes 0 for a named map.
func newGates(shards int) *gates {
	if shards == 0 {
		return &gates{named: make([]atomic.Pointer[[]*gate], 1<<14)}
	}
	return &gates{numbered: make([]atomic.Pointer[gate], shards)}
}

func (t *gates) bucket(name string) *atomic.Pointer[[]*gate] {
	return &t.named[maphash.String(nameSeed, name)%uint64(len(t.named))]
}

func (t *gates) find(key string) *gate {
	if t.named == nil {
		return t.numbered[ShardOfKey(key, len(t.numbered))].Load()
	}
	if bucket := t.bucket(key).Load(); bucket != nil {
		for _, g := range *bucket {
			if g.order.Name == key {
				return g
			}
		}
	}
	return nil
}

// setOpen must not run concurrently with itself.
func (t *gates) setOpen(g *gate, isOpen bool) {
	g.isOpen.Store(isOpen)
	switch {
	case t.named != nil:
		var others []*gate
		if old := t.bucket(g.order.Name).Load(); old != nil {
			others = slices.DeleteFunc(slices.Clone(*old), func(it *gate) bool { return it == g })
		}
		if isOpen {
			others = slices.Insert(others, 0, g)
		}
		t.bucket(g.order.Name).Store(&others)
	case g.order.Shard >= len(t.numbered):
	case isOpen:
		t.numbered[g.order.Shard].Store(g)
	default:
		t.numbered[g.order.Shard].CompareAndSwap(g, nil)
	}
}

func (g *gate) admit() (Guard, error) {
	if g == nil {
		return Guard{}, ErrNotServing
	}
	// Counted before the gate is checked. Then either whoever closes it sees this guard and waits, or this sees it closed.
	g.guards.Add(1)
	if !g.isOpen.Load() || g.lease.left() <= 0 {
		g.guards.Add(-1)
		return Guard{}, ErrNotServing
	}
	g.requests.Add(1)
	return Guard{gate: g}, nil
}

// Guard is permission to do one request's work on a shard. A hand-off waits until [Guard.Done]. Do not copy one.
//
// It shows that this worker alone held the shard when the guard was made. A process can be paused for longer than its
// lease at any point after that. So pass [Guard.Epoch] to whatever you write to, and have that refuse an epoch below the
// highest that it has seen.
type Guard struct {
	gate   *gate
	isDone bool
}

// Shard returns the shard's number.
func (g *Guard) Shard() int { return g.gate.order.Shard }

// Epoch returns the fencing token. Every later holder of the shard has a higher one.
func (g *Guard) Epoch() uint64 { return g.gate.order.Epoch }

// Context returns the shard's context: see [WorkerConfig.Acquire].
func (g *Guard) Context() context.Context { return g.gate.ctx }

// Valid reports whether the lease still runs. It reads the clock, so unlike a context it is never late. Check it before
// you answer after slow work.
func (g *Guard) Valid() bool { return g.gate.lease.left() > 0 }

// Done ends the guard. Calling it again does nothing.
func (g *Guard) Done() {
	if g.gate != nil && !g.isDone {
		g.isDone = true
		g.gate.guards.Add(-1)
	}
}

// Guard admits one request if this worker alone holds the shard of key, and otherwise returns [ErrNotServing]. In a
// named map the key is a shard's name. It takes no lock, and allocates nothing.
func (w *Worker) Guard(key string) (Guard, error) { return w.shards.gates.Load().find(key).admit() }

// GuardShard is [Worker.Guard] for a shard's number. It admits nothing in a named map. In a map that may grow, prefer
// Guard: a number that was worked out earlier may be another shard's.
func (w *Worker) GuardShard(shard int) (Guard, error) {
	if numbered := w.shards.gates.Load().numbered; 0 <= shard && shard < len(numbered) {
		return numbered[shard].Load().admit()
	}
	return Guard{}, ErrNotServing
}

// WaitGuard is [Worker.Guard], but until ctx ends it waits for a shard that is about to arrive. Routes name a holder a
// moment before it serves, so without that a planned move turns requests away.
func (w *Worker) WaitGuard(ctx context.Context, key string) (Guard, error) {
	for {
		// Read first, because a gate opens before its shard stops arriving.
		isArriving := w.shards.isArriving(key)
		if guard, err := w.Guard(key); err == nil || !isArriving || !sleep(ctx, pollInterval) {
			return guard, err
		}
	}
}
