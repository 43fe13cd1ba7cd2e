package shardwright

import (
	"bufio"
	"bytes"
	"context"
	"encoding/json"
	"errors"
	"net/http"
	"net/url"
	"time"
)

// A node sends a comment every 15 s.
const streamSilence = 30 * time.Second

// stream is the server-sent events of one node.
type stream struct {
	lines *bufio.Reader
	close context.CancelFunc
}

// open returns a stream that lasts until it is closed, or ctx ends.
func (c *Client) open(ctx context.Context, path string, query url.Values) (*stream, error) {
	var opened *stream
	err := c.retry(ctx, request{method: http.MethodGet, path: path, query: query}, func(attempt context.Context, out *http.Request) error {
		// The attempt's time limit is only for the start of the response.
		streamCtx, cancel := context.WithCancel(ctx)
		defer context.AfterFunc(attempt, cancel)()
		response, err := c.send(out.WithContext(streamCtx)) //nolint:bodyclose // Its context closes it.
		if err != nil {
			cancel()
			return err
		}
		opened = &stream{bufio.NewReader(response.Body), cancel}
		return nil
	})
	return opened, err
}

// next decodes the next event. After a transient error, open another stream.
func (s *stream) next(event any) error {
	for {
		silence := time.AfterFunc(streamSilence, s.close)
		line, err := s.lines.ReadBytes('\n')
		silence.Stop()
		if err != nil {
			return errorf(ErrUnavailable, "the stream has ended: %w", err)
		}
		data, ok := bytes.CutPrefix(line, []byte("data:"))
		if !ok {
			continue
		}
		var refusal struct{ Error *Error }
		if err := errors.Join(json.Unmarshal(data, &refusal), json.Unmarshal(data, event)); err != nil {
			return errorf(ErrUnavailable, "an event is not a controller's: %w", err)
		}
		if refusal.Error != nil {
			return refusal.Error
		}
		return nil
	}
}

// follow calls read for one stream after another, each on the next node, until ctx ends or an error will not pass.
func (c *Client) follow(ctx context.Context, path string, query func() url.Values, read func(*stream) error) error {
	for {
		node := c.current.Load()
		events, err := c.open(ctx, path, query())
		if err == nil {
			err = read(events)
			events.close()
		}
		if !c.mayPass(err) {
			return err
		}
		c.current.CompareAndSwap(node, node+1)
		if !pause(ctx, 100*time.Millisecond) {
			return ctx.Err()
		}
	}
}
