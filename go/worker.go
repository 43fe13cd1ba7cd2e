package shardwright

import (
	"cmp"
	"context"
	"log/slog"
	"sync/atomic"
	"time"
)

// WorkerConfig describes a worker and its service. Only Group is needed.
//
// Calls for one shard never overlap, and calls for different shards do. Any call may be repeated. One that returns an
// error or panics shows in the map's status, and is tried again. Each must return soon after its context ends.
type WorkerConfig struct {
	Group   string   // This worker's name in the map.
	Servers []string // Where routers should send its requests.
	Weight  int      // Its share is in proportion to this. 0 means 1.
	Zone    string
	Labels  map[string]string

	// Acquire gets ready to serve a shard. Guards are given out once it returns nil.
	//
	// Its ctx is the shard's context, which outlives the call: run the shard's background work under it. That is
	// cancelled with the cause [ErrLeaseLost] as soon as the lease is in doubt, and with [ErrReleased] before Release.
	Acquire func(ctx context.Context, order Order) error
	// Release stops all work on a shard. No guard for it exists any more. Fence your last writes with order.HeldEpoch.
	// With no order.Peer, the worker is stopping or has lost its lease, and another may be serving already.
	Release func(ctx context.Context, order Order) error
	// Prepare warms up, or copies the shard from order.Peer, which still serves it.
	Prepare func(ctx context.Context, order Order) error
	// Drop deletes what was staged, released or followed.
	Drop func(ctx context.Context, order Order) error
	// Follow, in a map with standbys, keeps a copy in sync with order.Peer until ctx ends. It calls caughtUp once the
	// copy is ready to take over. If it returns sooner, the copy counts as out of sync.
	Follow func(ctx context.Context, order Order, caughtUp func()) error
	// Grow lets the map grow. It is called while no shard is served, in place of their releases, to divide each copy
	// among its children. Each child is then acquired, with order.Parent set.
	Grow func(ctx context.Context, growth Growth) error
	// WorkDone returns a shard's running total of work, whose rise for each second is its load. By default guards are counted.
	WorkDone func(shard int) uint64
	// Report returns up to 4 KiB, as JSON, for the map's status.
	Report func() any

	// Identity, in a durable map, is a random name that you store with your data. A process with other data is refused.
	Identity string
	// MapID and Shards, in a durable map, are the [MapInfo] that you stored with your data, or 0 if there is none yet.
	MapID  uint64
	Shards int
	// Holdings, in a durable map, returns the epoch of each shard that your data says you serve. Those on which the
	// controller agrees are served with no call of Acquire, and no others are.
	Holdings func(ctx context.Context) (map[int]uint64, error)

	// StepTimeout is for each call but Prepare and Follow, and for a release's wait for guards. After a third of it,
	// that wait cancels the shard's context. The default is 30 s.
	StepTimeout time.Duration
	// PrepareTimeout is an hour by default.
	PrepareTimeout time.Duration
}

// Worker is one process's membership of a leased or durable map, as one group. Stop it with [Worker.Leave] or
// [Worker.Restart]. Otherwise its shards wait for its lease to end.
type Worker struct {
	m      *Map
	path   string
	config WorkerConfig
	log    *slog.Logger
	shards *shards

	current  atomic.Pointer[lease]
	renewNow chan struct{}
	// A restart cancels both of these.
	stopping, restarting context.Context
	stop, restart        context.CancelFunc
	done                 chan struct{}
	err                  error
}

// StartWorker returns once the controller has taken the worker, or has said that it must wait, as it must while another
// process has the group's name. ctx is only for that. From then on the worker attaches again whenever it has to.
func (m *Map) StartWorker(ctx context.Context, config WorkerConfig) (*Worker, error) {
	if config.Group == "" {
		return nil, errorf(ErrInvalid, "a worker needs a Group")
	}
	// This fails for a wrong name, token or mode.
	if _, err := ask[struct{}](ctx, m, get(groupPath(config.Group)+"/orders", nil)); err != nil {
		return nil, err
	}
	info, err := m.Info(ctx)
	if err != nil {
		return nil, err
	}
	config.StepTimeout = cmp.Or(config.StepTimeout, 30*time.Second)
	config.PrepareTimeout = cmp.Or(config.PrepareTimeout, time.Hour)
	w := &Worker{
		m: m, path: groupPath(config.Group), config: config, log: m.client.log.With("group", config.Group),
		renewNow: make(chan struct{}, 1), done: make(chan struct{}),
	}
	if info.Named {
		w.shards = newShards(&w.config, 0)
	} else {
		w.shards = newShards(&w.config, cmp.Or(config.Shards, info.Shards))
	}
	w.restarting, w.restart = context.WithCancel(context.Background())
	w.stopping, w.stop = context.WithCancel(w.restarting)
	asked, hasAsked := context.WithCancel(ctx)
	defer hasAsked()
	l := &lifecycle{Worker: w, hasAsked: hasAsked, attaching: w.stopping}
	if info.Mode == Durable {
		l.attaching = w.restarting
	}
	go func() {
		defer close(w.done)
		w.err = l.run()
	}()
	select {
	case <-w.done:
		return nil, w.err
	case <-asked.Done():
	}
	if ctx.Err() != nil {
		w.restart()
		return nil, ctx.Err()
	}
	return w, nil
}

// Leave hands every shard off, and leaves the map. That waits on other workers. If ctx ends first, it stops as
// [Worker.Restart] does, and returns the error of ctx. So does the last group of a durable map, with [ErrConflict].
func (w *Worker) Leave(ctx context.Context) error {
	w.stop()
	select {
	case <-w.done:
		return w.err
	case <-ctx.Done():
		return cmp.Or(w.Restart(), ctx.Err())
	}
}

// Restart releases every shard and stops, but keeps the group's assignment for the map's grace period. A process that
// starts under the same name meanwhile gets the same shards.
func (w *Worker) Restart() error {
	w.restart()
	<-w.done
	return w.err
}

// Done is closed once the worker has stopped, as it does by itself when an operator makes its group leave.
func (w *Worker) Done() <-chan struct{} { return w.done }

// Err returns why the worker has stopped. It is nil until then, and after a stop in good order.
func (w *Worker) Err() error {
	select {
	case <-w.done:
		return w.err
	default:
		return nil
	}
}

// Attached reports whether the worker has a lease that has not run out.
func (w *Worker) Attached() bool {
	l := w.current.Load()
	return l != nil && l.left() > 0
}

// Held returns the shards that it serves now, each as the order that it was acquired by.
func (w *Worker) Held() map[int]Order {
	held := map[int]Order{}
	for _, g := range w.shards.heldGates() {
		if g.isOpen.Load() && g.lease.left() > 0 {
			held[g.order.Shard] = g.order
		}
	}
	return held
}

// SetFailure says that the service cannot serve a shard that it has acquired. Call it after each failed attempt, and with
// nil once the shard works again. Until then the map is unhealthy, and a leased map may try the shard on another group.
func (w *Worker) SetFailure(shard int, err error) {
	if w.shards.setFailure(shard, err) {
		w.renewSoon()
	}
}

func (w *Worker) renewSoon() {
	select {
	case w.renewNow <- struct{}{}:
	default:
	}
}
