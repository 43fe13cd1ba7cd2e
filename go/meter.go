package shardwright

import (
	"context"
	"encoding/json"
	"math"
	"time"
)

// keepReporting runs apart from the renewals, so that a slow Report cannot cost the lease.
func (s *session) keepReporting(ctx context.Context) error {
	for s.config.Report != nil && ctx.Err() == nil {
		err := protect(func() error {
			report, err := json.Marshal(s.config.Report())
			if err == nil {
				s.report.Store((*json.RawMessage)(&report))
			}
			return err
		})
		if err != nil {
			s.log.Warn("the service gave no report", "error", err)
		}
		sleep(ctx, s.length()/5)
	}
	<-ctx.Done()
	return ctx.Err()
}

// keepMetering turns running totals of work into the rates that the controller wants as loads.
func (s *session) keepMetering(ctx context.Context) error {
	before, readAt := map[*gate]uint64{}, time.Now()
	for {
		interval := time.Duration(s.loadInterval.Load()) * time.Millisecond
		if interval == 0 {
			if !sleep(ctx, s.length()/5) {
				return ctx.Err()
			}
			continue
		}
		totals, loads, elapsed := s.totals(), map[string]uint32{}, time.Since(readAt)
		for g, total := range totals {
			// A shard that is new here keeps its last load for now.
			if earlier, ok := before[g]; ok && total >= earlier {
				loads[g.order.id()] = uint32(min(math.Round(float64(total-earlier)/elapsed.Seconds()), math.MaxUint32))
			}
		}
		before, readAt = totals, readAt.Add(elapsed)
		if s.loads.Store(&loads); len(loads) > 0 && interval < s.length()/5 {
			s.renewSoon()
		}
		if !sleep(ctx, interval) {
			return ctx.Err()
		}
	}
}

func (s *session) totals() map[*gate]uint64 {
	totals := map[*gate]uint64{}
	err := protect(func() error {
		for _, g := range s.shards.heldGates() {
			if g.isOpen.Load() {
				if totals[g] = g.requests.Load(); s.config.WorkDone != nil {
					totals[g] = s.config.WorkDone(g.order.Shard)
				}
			}
		}
		return nil
	})
	if err != nil {
		s.log.Warn("the service gave no totals of work", "error", err)
		clear(totals)
	}
	return totals
}
