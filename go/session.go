package shardwright

import (
	"cmp"
	"context"
	"encoding/json"
	"maps"
	"net/http"
	"net/url"
	"slices"
	"sync"
	"sync/atomic"
	"time"
)

const (
	ordersWait = 30 * time.Second
	maxAcks    = 10_000
	maxFailing = 1000
)

type holding struct {
	Shard int    `json:"shard"`
	Epoch uint64 `json:"epoch"`
	Name  string `json:"name,omitempty"`
}

type attachment struct {
	Incarnation uint64
	LeaseMillis int64 `json:"lease_ms"`
	Map         MapInfo
	Holdings    []holding
}

type standing struct {
	Place              string
	ReportDropped      bool  `json:"report_dropped"`
	KeepServing        bool  `json:"keep_serving"`
	LoadIntervalMillis int64 `json:"load_interval_ms"`
}

type ack struct {
	Shard  int    `json:"shard"`
	Epoch  uint64 `json:"epoch"`
	Step   string `json:"step"`
	Shards int    `json:"shards,omitempty"`
	Error  string `json:"error,omitempty"`
}

// session is the worker's side of the protocol for one incarnation. Whatever ends it ends its lease, with the cause.
type session struct {
	*Worker
	attachment
	lease   *lease
	acks    chan ack
	places  chan string     // The group's place in the map, each time that it changes.
	runners map[int]*runner // Only takeOrders uses these.

	report       atomic.Pointer[json.RawMessage]
	loads        atomic.Pointer[map[string]uint32] // Those that have not been sent.
	loadInterval atomic.Int64
}

// runner carries out one shard's latest order.
type runner struct {
	replace context.CancelFunc
	done    chan struct{}
}

func (w *Worker) newSession(reply attachment, sent time.Duration) *session {
	s := &session{Worker: w, attachment: reply, lease: &lease{}, acks: make(chan ack, maxAcks), places: make(chan string, 1), runners: map[int]*runner{}}
	s.lease.ctx, s.lease.cancel = context.WithCancelCause(context.Background())
	s.renewed(sent, reply.Map.KeepServing != nil && *reply.Map.KeepServing)
	return s
}

func (s *session) length() time.Duration { return time.Duration(s.LeaseMillis) * time.Millisecond }

func (s *session) renewed(sent time.Duration, keepServing bool) {
	s.lease.renew(sent, s.length(), s.Map.Mode == Leased && !keepServing)
}

func (s *session) post(route string, body object) request {
	body["incarnation"] = s.Incarnation
	return request{method: http.MethodPost, path: s.path + route, body: body}
}

func (s *session) detach(ctx context.Context, mode string) (place string, err error) {
	reply, err := ask[standing](ctx, s.m, s.post("/detach", object{"mode": mode}))
	return reply.Place, err
}

// persist tries until attempt succeeds, ctx ends, or it fails for a reason that will not pass.
func (s *session) persist(ctx context.Context, attempt func() error) error {
	for {
		err, wait := attempt(), 50*time.Millisecond
		if !isTransient(err) {
			wait = min(s.length()/5, time.Second)
		}
		if !s.m.client.mayPass(err) || !pause(ctx, wait) {
			return err
		}
	}
}

// watchLease cancels the shards' contexts once the lease is in doubt. Guards do not depend on it.
func (s *session) watchLease(ctx context.Context) error {
	// Timers stop while the machine is suspended.
	for s.lease.left() > 0 && sleep(ctx, min(s.lease.left(), 500*time.Millisecond)) { //nolint:revive // It only waits.
	}
	return errorf(ErrLeaseLost, "its lease ran out before the controller renewed it")
}

func (s *session) keepRenewing(ctx context.Context) error {
	interval := s.length() / 5
	attempt := min(max(interval, 250*time.Millisecond), time.Second)
	warn := sync.OnceFunc(func() { s.log.Warn("the controller drops the report, which may be up to 4 KiB") })
	for {
		var sent time.Duration
		var reply standing
		err := s.persist(ctx, func() (err error) {
			failing := []failure{}
			s.shards.locked(func() { failing = slices.AppendSeq(failing, maps.Values(s.shards.failing)) })
			body := object{"report": s.report.Load(), "failing": failing[:min(len(failing), maxFailing)]}
			if loads := s.loads.Swap(nil); loads != nil {
				body["loads"] = loads
			}
			renewal := s.post("/renew", body)
			renewal.attempt, renewal.timeout = attempt, 3*attempt
			sent = uptime()
			reply, err = ask[standing](ctx, s.m, renewal)
			return err
		})
		if err != nil {
			return err
		}
		s.renewed(sent, reply.KeepServing)
		s.loadInterval.Store(reply.LoadIntervalMillis)
		if reply.ReportDropped {
			warn()
		}
		select {
		case <-ctx.Done():
			return ctx.Err()
		case <-s.renewNow:
		case <-time.After(sent + interval - uptime()):
		}
	}
}

func (s *session) keepAcknowledging(ctx context.Context) error {
	for {
		var acks []ack
		select {
		case <-ctx.Done():
			return ctx.Err()
		case first := <-s.acks:
			for acks = append(acks, first); len(s.acks) > 0 && len(acks) < maxAcks; {
				acks = append(acks, <-s.acks)
			}
		}
		err := s.persist(ctx, func() error {
			_, err := ask[struct{}](ctx, s.m, s.post("/ack", object{"acks": acks}))
			return err
		})
		if err != nil {
			return err
		}
	}
}

func (s *session) acknowledge(order Order, err error) {
	it := ack{Shard: order.Shard, Epoch: order.Epoch, Step: order.Step, Shards: order.Shards}
	if err != nil {
		s.log.Warn("a step failed", "step", order.Step, "shard", order.id(), "error", err)
		it.Error = cmp.Or(describe(err), "an error with no text")
	}
	select {
	case s.acks <- it:
	case <-s.lease.ctx.Done():
	}
}

// takeOrders carries out orders, and those that follow, until ctx ends. It returns only once none is running.
func (s *session) takeOrders(ctx context.Context, orders []Order) {
	defer s.endRunners()
	place, cursor := "joined", uint64(0)
	for {
		for _, order := range orders {
			if order.Shards > s.shards.count() && !s.grow(ctx, order) {
				return
			}
			s.start(ctx, order)
		}
		poll := get(s.path+"/orders", url.Values{
			"incarnation": {decimal(s.Incarnation)}, "cursor": {decimal(cursor)}, "place": {place},
			"wait_ms": {decimal(uint64(ordersWait.Milliseconds()))},
		})
		poll.attempt, poll.timeout = ordersWait+defaultAttempt, ordersWait+defaultAttempt
		type page struct {
			Orders []Order
			Cursor uint64
			Place  string
		}
		var reply page
		if err := s.persist(ctx, func() (err error) { reply, err = ask[page](ctx, s.m, poll); return err }); err != nil {
			if ctx.Err() == nil {
				s.lease.end(err)
			}
			return
		}
		if orders, cursor = reply.Orders, reply.Cursor; reply.Place != place {
			place = reply.Place
			select {
			case <-s.places:
			default:
			}
			s.places <- place
		}
	}
}

// grow must come before any order for a child, because the controller takes that order's acknowledgement to mean that
// no parent is served any more. It reports whether it succeeded before ctx ended.
func (s *session) grow(ctx context.Context, order Order) bool {
	s.endRunners()
	for wait := 100 * time.Millisecond; ; wait = min(2*wait, 10*time.Second) {
		err := s.shards.grow(s.lease.ctx, order.Shards)
		if err == nil {
			return true
		}
		if s.acknowledge(order, err); !pause(ctx, wait) {
			return false
		}
	}
}

func (s *session) endRunners() {
	for _, it := range s.runners {
		it.replace()
	}
	for _, it := range s.runners {
		<-it.done
	}
	clear(s.runners)
}

// start cancels the shard's running prepare or follow, which may take hours. It waits for any other step.
func (s *session) start(ctx context.Context, order Order) {
	wanted, replace := context.WithCancel(ctx)
	earlier, done := s.runners[order.Shard], make(chan struct{})
	s.runners[order.Shard] = &runner{replace, done}
	go func() {
		defer close(done)
		defer replace()
		if earlier != nil {
			earlier.replace()
			<-earlier.done
		}
		if order.Step == "follow" {
			defer s.shards.unfollow(order.Shard)
		}
		for wait := 100 * time.Millisecond; wanted.Err() == nil && s.attempt(wanted, order); wait = min(2*wait, 10*time.Second) {
			pause(wanted, wait)
		}
	}()
}

// attempt reports whether the order is to be tried again.
func (s *session) attempt(wanted context.Context, order Order) bool {
	if order.Step != "follow" {
		err := s.shards.perform(wanted, s.lease, order)
		if order.Step != "prepare" || wanted.Err() == nil {
			s.acknowledge(order, err)
		}
		// The controller cancels the hand-off after any other failed step.
		return err != nil && (order.Step == "acquire" || order.Step == "drop")
	}
	var hasCaughtUp atomic.Bool
	err := s.shards.follow(wanted, order, func() {
		if wanted.Err() == nil && !hasCaughtUp.Swap(true) {
			s.acknowledge(order, nil)
		}
	})
	switch {
	case wanted.Err() != nil:
	case hasCaughtUp.Swap(true):
		// The controller counts the copy as ready until it hears this, and then sends another order.
		s.SetFailure(order.Shard, err)
		<-wanted.Done()
	default:
		s.acknowledge(order, err)
	}
	return true
}
