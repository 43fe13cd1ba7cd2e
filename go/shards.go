package shardwright

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"maps"
	"slices"
	"strconv"
	"sync"
	"sync/atomic"
	"time"
)

const pollInterval = 2 * time.Millisecond

// shards carries out orders: it calls the service, and opens and closes gates. A gate opens only after Acquire has
// succeeded. It closes, and the requests that it admitted end, before Release is called. The caller runs one order at a
// time for each shard.
type shards struct {
	config *WorkerConfig
	gates  atomic.Pointer[gates]

	mu       sync.Mutex
	held     map[int]*gate // From the start of an acquire until a release has succeeded.
	followed map[int]Order
	failing  map[int]failure
	arriving map[string]bool // By id: those that are prepared, or being acquired.
}

type failure struct {
	Shard    int    `json:"shard"`
	Epoch    uint64 `json:"epoch"`
	Error    string `json:"error"`
	Attempts uint32 `json:"attempts"`
}

// id is what the controller knows a shard by, in text.
func (o Order) id() string { return cmp.Or(o.Name, strconv.Itoa(o.Shard)) }

func newShards(config *WorkerConfig, count int) *shards {
	s := &shards{config: config, held: map[int]*gate{}, followed: map[int]Order{}, failing: map[int]failure{}, arriving: map[string]bool{}}
	s.gates.Store(newGates(count))
	return s
}

// count is 0 in a named map.
func (s *shards) count() int { return len(s.gates.Load().numbered) }

func (s *shards) locked(change func()) {
	s.mu.Lock()
	defer s.mu.Unlock()
	change()
}

func (s *shards) isArriving(key string) (is bool) {
	s.locked(func() {
		if count := s.count(); count > 0 {
			key = strconv.Itoa(ShardOfKey(key, count))
		}
		is = s.arriving[key]
	})
	return is
}

func (s *shards) heldGates() (all []*gate) {
	s.locked(func() { all = slices.Collect(maps.Values(s.held)) })
	return all
}

// protect turns a panic of the service into an error.
func protect(call func() error) (err error) {
	defer func() {
		if cause := recover(); cause != nil {
			err = fmt.Errorf("panic: %v", cause)
		}
	}()
	return call()
}

func invoke[T any](ctx context.Context, limit time.Duration, callback func(context.Context, T) error, argument T) error {
	if callback == nil {
		return nil
	}
	ctx, cancel := context.WithTimeout(ctx, limit)
	defer cancel()
	return protect(func() error { return callback(ctx, argument) })
}

// perform carries out any order but follow. wanted ends when a later order replaces this one.
func (s *shards) perform(wanted context.Context, l *lease, order Order) error {
	s.locked(func() {
		if delete(s.arriving, order.id()); order.Step == "acquire" {
			s.arriving[order.id()] = true
		}
	})
	switch order.Step {
	case "prepare":
		err := invoke(wanted, s.config.PrepareTimeout, s.config.Prepare, order)
		if err == nil {
			s.locked(func() { s.arriving[order.id()] = true })
		}
		return err
	case "acquire":
		return s.acquire(l, order, s.config.Acquire)
	case "release":
		return s.release(l.ctx, order)
	case "drop":
		return invoke(l.ctx, s.config.StepTimeout, s.config.Drop, order)
	}
	return errors.New("this worker is too old to know the step; upgrade it")
}

func (s *shards) acquire(l *lease, order Order, callback func(context.Context, Order) error) error {
	var old *gate
	s.locked(func() { old = s.held[order.Shard] })
	if old != nil && old.order.Epoch == order.Epoch && old.isOpen.Load() {
		s.locked(func() { delete(s.arriving, order.id()) })
		return nil
	}
	if err := s.close(old); err != nil {
		return err
	}
	g := &gate{order: order, lease: l}
	g.ctx, g.cancel = context.WithCancelCause(l.ctx)
	s.locked(func() {
		s.held[order.Shard] = g
		delete(s.failing, order.Shard)
	})
	if callback != nil {
		timer := time.AfterFunc(s.config.StepTimeout, func() { g.cancel(context.DeadlineExceeded) })
		err := protect(func() error { return callback(g.ctx, order) })
		if !timer.Stop() {
			err = cmp.Or(err, context.DeadlineExceeded)
		}
		if err != nil {
			g.cancel(err)
			return err
		}
	}
	s.locked(func() {
		s.gates.Load().setOpen(g, true)
		delete(s.arriving, order.id())
	})
	return nil
}

// close admits no more requests, and gives those in flight a third of the step's time. Then it cancels the shard's
// context, and waits for them for the rest.
func (s *shards) close(g *gate) error {
	if g == nil {
		return nil
	}
	s.locked(func() { s.gates.Load().setOpen(g, false) })
	// A lease that has ended may not have reached the shard's context yet.
	cancel := func() { g.cancel(cmp.Or[error](context.Cause(g.lease.ctx), ErrReleased)) }
	defer cancel()
	for began := time.Now(); g.guards.Load() > 0; time.Sleep(pollInterval) {
		if time.Since(began) > s.config.StepTimeout/3 {
			cancel()
		}
		if time.Since(began) > s.config.StepTimeout {
			return fmt.Errorf("a guard was still held after %v", s.config.StepTimeout)
		}
	}
	return nil
}

func (s *shards) release(ctx context.Context, order Order) error {
	var g *gate
	s.locked(func() { g = s.held[order.Shard] })
	if err := s.close(g); err != nil {
		return err
	}
	if g != nil {
		order.HeldEpoch = cmp.Or(order.HeldEpoch, g.order.Epoch)
	}
	if err := invoke(ctx, s.config.StepTimeout, s.config.Release, order); err != nil {
		return err
	}
	s.locked(func() {
		delete(s.held, order.Shard)
		delete(s.failing, order.Shard)
	})
	return nil
}

// follow returns when the copy is no longer kept in sync.
func (s *shards) follow(wanted context.Context, order Order, caughtUp func()) error {
	s.locked(func() {
		s.followed[order.Shard] = order
		delete(s.arriving, order.id())
	})
	if s.config.Follow == nil {
		return errors.New("this worker keeps no standbys")
	}
	return cmp.Or(protect(func() error { return s.config.Follow(wanted, order, caughtUp) }), errors.New("the worker's Follow has returned"))
}

func (s *shards) unfollow(shard int) {
	s.locked(func() {
		delete(s.followed, shard)
		delete(s.failing, shard)
	})
}

// each runs step for all the shards that are held, at once.
func (s *shards) each(step func(*gate) error) error {
	all := s.heldGates()
	failures := make([]error, len(all))
	var running sync.WaitGroup
	for i, g := range all {
		running.Add(1)
		go func() {
			defer running.Done()
			failures[i] = step(g)
		}()
	}
	running.Wait()
	return errors.Join(failures...)
}

// grow stops serving every parent, and has the service divide them. No order may be running.
func (s *shards) grow(ctx context.Context, to int) error {
	growth := Growth{s.count(), to}
	s.locked(func() {
		for _, g := range s.held {
			s.arriving[g.order.id()] = true
		}
	})
	if err := s.each(s.close); err != nil {
		return err
	}
	if err := invoke(ctx, s.config.StepTimeout, s.config.Grow, growth); err != nil {
		return err
	}
	s.locked(func() {
		parents := s.arriving
		s.held, s.failing, s.arriving = map[int]*gate{}, map[int]failure{}, map[string]bool{}
		for id := range parents {
			parent, _ := strconv.Atoi(id)
			for child, end := growth.Children(parent); child < end; child++ {
				s.arriving[strconv.Itoa(child)] = true
			}
		}
		s.gates.Store(newGates(to))
	})
	return nil
}

// releaseAll ends an incarnation. It returns nil only if the service certainly serves nothing. No order may be running.
func (s *shards) releaseAll() error {
	s.locked(func() { clear(s.arriving) })
	err := s.each(func(g *gate) error {
		last := Order{Shard: g.order.Shard, Name: g.order.Name, Step: "release", Epoch: g.order.Epoch, HeldEpoch: g.order.Epoch}
		return errors.Join(s.close(g), invoke(context.Background(), s.config.StepTimeout, s.config.Release, last))
	})
	s.locked(func() {
		clear(s.held)
		clear(s.failing)
	})
	return err
}

// setFailure takes nil for none. It reports whether the shard has started or stopped failing.
func (s *shards) setFailure(shard int, err error) (isNews bool) {
	s.locked(func() {
		old, wasFailing := s.failing[shard]
		epoch := s.followed[shard].Epoch
		if g := s.held[shard]; g != nil {
			epoch = g.order.Epoch
		}
		if delete(s.failing, shard); err != nil && epoch != 0 {
			s.failing[shard] = failure{shard, epoch, describe(err), old.Attempts + 1}
		}
		isNews = wasFailing != (err != nil)
	})
	return isNews
}

func describe(err error) string { return fmt.Sprintf("%.500s", err.Error()) }
