package shardwright

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"sync"
	"time"
)

// lifecycle is a worker's main loop: attach, serve, and after a lost lease, attach again.
type lifecycle struct {
	*Worker
	hasAsked  func()
	isResumed bool
	// attaching ends when the worker may stop with no attachment. A durable group needs one to hand its data off.
	attaching context.Context
	// refusal says why the group could not leave.
	refusal  error
	holdings map[int]uint64
	// names are those of the shards that the last incarnation held.
	names map[holding]string
	// ended serves nothing, though the controller may still count it as alive.
	ended *session
}

// These end an incarnation in good order.
var (
	errLeft    = errors.New("the group has left")
	errRestart = errors.New("the worker is stopping for a restart")
)

func (l *lifecycle) run() error {
	for {
		s, err := l.attach()
		if s == nil {
			if l.attaching.Err() == nil {
				return err
			}
			ctx, cancel := context.WithTimeout(context.Background(), time.Second)
			defer cancel()
			_ = l.endLastSession(ctx) // If this fails, its lease runs out instead.
			return nil
		}
		end, unreleased := l.serve(s)
		if l.ended = s; unreleased != nil {
			l.log.Error("a shard was not released", "error", unreleased)
			l.ended = nil
		}
		switch {
		case errors.Is(end, errLeft):
			_, _ = s.detach(context.Background(), "leave") // The last detach has usually ended the incarnation already.
			return nil
		case errors.Is(end, errRestart) && unreleased != nil:
			return fmt.Errorf("shardwright: a shard could not be released, so the lease must run out: %w", unreleased)
		case errors.Is(end, errRestart):
			return cmp.Or(l.endLastSession(context.Background()), l.refusal)
		case !errors.Is(end, ErrLeaseLost):
			return end
		case len(l.holdings) > 0 || l.stopping.Err() == nil:
			l.log.Warn("the worker lost its shards", "cause", end)
		default:
			// A worker that has handed everything off loses its lease by leaving.
			l.attaching = l.stopping
		}
	}
}

// endLastSession keeps the group's assignment, and spares the next incarnation the wait for a lease.
func (l *lifecycle) endLastSession(ctx context.Context) error {
	if l.ended != nil {
		if _, err := l.ended.detach(ctx, "restart"); err != nil && !errors.Is(err, ErrLeaseLost) {
			return err
		}
	}
	l.ended = nil
	return nil
}

// attach returns no session and no error if an operator has made the group leave.
func (l *lifecycle) attach() (*session, error) {
	for lastLogged := ""; ; {
		s, err := l.tryAttach(l.attaching)
		// A conflict is another process of this name, whose lease has yet to end.
		if !errors.Is(err, ErrConflict) && !l.m.client.mayPass(err) {
			if s == nil {
				return nil, err
			}
			if err := l.checkSize(s.Map); err != nil {
				l.ended = s
				return nil, errors.Join(err, l.endLastSession(l.attaching))
			}
			l.hasAsked()
			return s, nil
		}
		if l.hasAsked(); err.Error() != lastLogged && l.attaching.Err() == nil {
			lastLogged = err.Error()
			l.log.Warn("waiting to attach", "error", err)
		}
		if !pause(l.attaching, 200*time.Millisecond) {
			return nil, err
		}
	}
}

func (l *lifecycle) tryAttach(ctx context.Context) (*session, error) {
	if err := cmp.Or(ctx.Err(), l.endLastSession(ctx)); err != nil {
		return nil, err
	}
	config := &l.config
	if config.Holdings != nil {
		read := func(ctx context.Context, _ any) (err error) { l.holdings, err = config.Holdings(ctx); return err }
		if err := invoke(ctx, config.StepTimeout, read, nil); err != nil {
			return nil, errorf(ErrUnavailable, "Holdings failed: %v", err)
		}
	}
	body := struct {
		Group
		Resume   bool      `json:"resume"`
		Identity string    `json:"identity"`
		MapID    uint64    `json:"map_id"`
		Shards   int       `json:"shards"`
		Features []string  `json:"features,omitempty"`
		Holdings []holding `json:"holdings,omitempty"`
	}{Group: Group{config.Servers, config.Weight, config.Zone, config.Labels}, Resume: l.isResumed, Identity: config.Identity, MapID: config.MapID}
	for shard, epoch := range l.holdings {
		claim := holding{Shard: shard, Epoch: epoch}
		claim.Name = l.names[claim]
		body.Holdings = append(body.Holdings, claim)
	}
	if config.Follow != nil {
		body.Features = append(body.Features, "follow")
	}
	if config.Grow != nil {
		body.Features, body.Shards = append(body.Features, "grow"), l.shards.count()
	}
	sent := uptime()
	reply, err := ask[attachment](ctx, l.m, post(l.path+"/attach", body))
	if err != nil || reply.Incarnation == 0 {
		return nil, err
	}
	if l.isResumed = true; reply.Map.Mode == Durable {
		config.MapID = reply.Map.ID
	}
	return l.newSession(reply, sent), nil
}

func (l *lifecycle) checkSize(info MapInfo) error {
	ours := l.shards.count()
	switch {
	case info.Named && ours == 0, !info.Named && ours == info.Shards:
	case info.Named || ours == 0 || l.config.Grow == nil:
		return errorf(ErrConflict, "the map now has another number of shards")
	case info.Shards < ours:
		// After a restore. If it has more, an order will say so.
		l.shards.gates.Store(newGates(info.Shards))
	}
	return nil
}

// resume takes up a durable group's shards, and returns the orders for those that must be acquired.
func (l *lifecycle) resume(s *session) (orders []Order) {
	shards := s.Map.Shards
	if s.Map.Named {
		shards = 0
	}
	for _, it := range s.Holdings {
		order := Order{Shard: it.Shard, Name: it.Name, Step: "acquire", Epoch: it.Epoch, Shards: shards}
		if l.config.Holdings == nil || shards != l.shards.count() {
			orders = append(orders, order)
		} else if l.holdings[it.Shard] == it.Epoch {
			// A shard that the service's data lacks stays closed, or it would be served stale.
			_ = l.shards.acquire(s.lease, order, nil) // Nothing is held, and nothing is called, so it cannot fail.
		}
	}
	return orders
}

// serve returns why the incarnation has ended, and any failure to release its shards.
func (l *lifecycle) serve(s *session) (end, unreleased error) {
	l.current.Store(s.lease)
	first := l.resume(s)
	var loops sync.WaitGroup
	for _, loop := range []func(context.Context) error{s.watchLease, s.keepRenewing, s.keepAcknowledging, s.keepReporting, s.keepMetering} {
		loops.Add(1)
		go func() {
			defer loops.Done()
			s.lease.end(loop(s.lease.ctx))
		}()
	}
	// In a stop in good order the lease outlasts the orders, so that the requests in flight can finish.
	taking, stopTaking := context.WithCancelCause(s.lease.ctx)
	defer context.AfterFunc(l.restarting, func() { stopTaking(errRestart) })()
	loops.Add(1)
	go func() {
		defer loops.Done()
		stopTaking(l.untilLeft(taking, s))
	}()
	s.takeOrders(taking, first)
	end = context.Cause(taking)

	l.holdings, l.names = map[int]uint64{}, map[holding]string{}
	for _, g := range l.shards.heldGates() {
		l.holdings[g.order.Shard] = g.order.Epoch
		l.names[holding{Shard: g.order.Shard, Epoch: g.order.Epoch}] = g.order.Name
	}
	unreleased = l.shards.releaseAll()
	s.lease.end(ErrReleased)
	loops.Wait()
	return end, unreleased
}

func (l *lifecycle) untilLeft(ctx context.Context, s *session) error {
	for l.stopping.Err() == nil {
		select {
		case <-ctx.Done():
			return ctx.Err()
		case <-l.stopping.Done():
		case place := <-s.places:
			// A durable group that is not in the config is a spare, and stays.
			if place == "left" && s.Map.Mode == Leased {
				return errLeft
			}
		}
	}
	for l.restarting.Err() == nil {
		var place string
		err := s.persist(ctx, func() (err error) { place, err = s.detach(ctx, "leave"); return err })
		switch {
		case errors.Is(err, ErrConflict):
			l.refusal = err
			return errRestart
		case err != nil:
			return err
		case place == "left":
			return errLeft
		}
		select {
		case <-ctx.Done():
			return ctx.Err()
		case <-s.places:
		}
	}
	return errRestart
}
