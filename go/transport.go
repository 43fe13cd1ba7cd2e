package shardwright

import (
	"bytes"
	"cmp"
	"context"
	cryptorand "crypto/rand"
	"encoding/json"
	"errors"
	"io"
	"math/rand/v2"
	"net/http"
	"net/http/httptrace"
	"net/url"
	"os"
	"strings"
	"sync/atomic"
	"time"
)

const defaultAttempt = 3 * time.Second

// request is one call to the controller, which may take several attempts.
type request struct {
	method, path string
	query        url.Values
	body         any
	once         bool          // Every attempt has the same idempotency key, so that it runs at most once.
	attempt      time.Duration // For the first attempt. It doubles after each that runs out.
	timeout      time.Duration // For all of them.
}

// call tries one node after another until one answers, and decodes the answer into reply.
func (c *Client) call(ctx context.Context, r request, reply any) error {
	return c.retry(ctx, r, func(ctx context.Context, out *http.Request) error {
		response, err := c.send(out.WithContext(ctx))
		if err != nil {
			return err
		}
		defer response.Body.Close()
		body, err := io.ReadAll(response.Body)
		if err == nil && reply != nil {
			err = json.Unmarshal(body, reply)
		}
		if err != nil {
			return unanswered(out, err)
		}
		return nil
	})
}

func (c *Client) retry(ctx context.Context, r request, attempt func(context.Context, *http.Request) error) error {
	ctx, cancel := context.WithTimeout(ctx, cmp.Or(r.timeout, c.timeout))
	defer cancel()
	var body []byte
	if r.body != nil {
		var err error
		if body, err = json.Marshal(r.body); err != nil {
			return errorf(ErrInvalid, "the request is not JSON: %w", err)
		}
	}
	key, limit := cryptorand.Text(), cmp.Or(r.attempt, defaultAttempt)
	var inDoubt error
	for failures := 1; ; failures++ {
		node, token := c.current.Load(), *c.token.Load()
		target := c.nodes[int(node)%len(c.nodes)] + "/v1/" + r.path + "?" + r.query.Encode()
		out, err := http.NewRequest(r.method, target, bytes.NewReader(body))
		if err != nil {
			return errorf(ErrInvalid, "%w", err)
		}
		if r.once {
			out.Header.Set("Idempotency-Key", key)
		}
		if token != "" {
			out.Header.Set("Authorization", "Bearer "+token)
		}
		attemptCtx, cancel := context.WithTimeout(ctx, limit)
		err = attempt(attemptCtx, out)
		if attemptCtx.Err() != nil {
			limit *= 2
		}
		cancel()

		switch {
		case err == nil:
			return nil
		case errors.Is(err, ErrUnauthenticated) && c.tokenFile != "" && c.readToken() == nil && *c.token.Load() != token:
			continue
		case errors.Is(err, ErrUnauthenticated), errors.Is(err, ErrForbidden), errors.Is(err, ErrTooLarge):
			// These are refused before the log, so they say nothing of an earlier attempt.
			return cmp.Or(inDoubt, err)
		case !isTransient(err):
			return err
		case errors.Is(err, ErrUnknown):
			inDoubt = err
		}
		c.current.CompareAndSwap(node, node+1)
		if failures%len(c.nodes) == 0 {
			pause(ctx, min(time.Duration(failures)*20*time.Millisecond, 200*time.Millisecond))
		}
		if ctx.Err() != nil {
			var last *Error
			errors.As(cmp.Or(inDoubt, err), &last)
			last.cause = errors.Join(last.cause, ctx.Err())
			return last
		}
	}
}

// send returns only a response that has the status 200.
func (c *Client) send(out *http.Request) (*http.Response, error) {
	// The last error does not tell, because net/http may itself send a request again on a new connection.
	var maybeSent atomic.Bool
	trace := &httptrace.ClientTrace{GotConn: func(httptrace.GotConnInfo) { maybeSent.Store(true) }}
	response, err := c.http.RoundTrip(out.WithContext(httptrace.WithClientTrace(c.pingers[out.URL.Host].watch(out.Context()), trace)))
	if err != nil && !maybeSent.Load() {
		unreachable := errorf(ErrUnavailable, "cannot reach %s: %w", out.URL.Host, err)
		unreachable.Help = "start a controller, or check the endpoints"
		return nil, unreachable
	}
	if err != nil {
		return nil, unanswered(out, err)
	}
	if response.StatusCode == http.StatusOK {
		return response, nil
	}
	defer response.Body.Close()
	var refusal struct{ Error *Error }
	if json.NewDecoder(io.LimitReader(response.Body, 1<<20)).Decode(&refusal) == nil && refusal.Error != nil {
		return nil, refusal.Error
	}
	return nil, unanswered(out, errors.New(response.Status+", and not as a controller would"))
}

func unanswered(out *http.Request, cause error) error {
	code := ErrUnknown
	if out.Method == http.MethodGet {
		code = ErrUnavailable
	}
	return errorf(code, "no answer from %s: %w", out.URL.Host, cause)
}

// mayPass reports whether something that runs for ever should try again after err.
func (c *Client) mayPass(err error) bool {
	return isTransient(err) || errors.Is(err, ErrUnauthenticated) && c.tokenFile != ""
}

func (c *Client) readToken() error {
	text, err := os.ReadFile(c.tokenFile)
	if err != nil {
		return errorf(ErrInvalid, "cannot read the token: %w", err)
	}
	first, _, _ := strings.Cut(strings.TrimSpace(strings.TrimPrefix(string(text), "\ufeff")), "\n")
	return c.setToken(first)
}

func (c *Client) setToken(token string) error {
	token = strings.TrimSpace(token)
	if strings.ContainsFunc(token, func(r rune) bool { return r < ' ' || r > '~' }) {
		return errorf(ErrInvalid, "a token must be printable ASCII")
	}
	c.token.Store(&token)
	return nil
}

// pause waits for between half of limit and all of it. It reports whether ctx goes on.
func pause(ctx context.Context, limit time.Duration) bool {
	return sleep(ctx, limit/2+rand.N(limit/2+1))
}

func sleep(ctx context.Context, length time.Duration) bool {
	select {
	case <-ctx.Done():
	case <-time.After(length):
	}
	return ctx.Err() == nil
}
