package shardwright

import (
	"bytes"
	"context"
	"errors"
	"io"
	"net/http"
	"net/http/httputil"
	"sync"
	"sync/atomic"
	"time"
)

// These are also those of "shardwright proxy", so it can stand in front of [Worker.Middleware].
const (
	forwardedHeader = "Shardwright-Forwarded" // The request has been routed, and must not be passed on.
	ranHeader       = "Shardwright-Ran"       // A status of 421 is the service's own.
)

const (
	maxKeptBody = 1 << 20
	// arrivalWait is how long a request waits for a shard that is about to arrive.
	arrivalWait = 250 * time.Millisecond
)

// KeyFunc returns the key that a request is for, or "" if it has none.
type KeyFunc func(*http.Request) string

// HeaderKey takes the key from a header. A request with several has none.
func HeaderKey(name string) KeyFunc {
	return func(r *http.Request) string { return only(r.Header.Values(name)) }
}

// QueryKey takes the key from a parameter of the query. A request with several has none.
func QueryKey(name string) KeyFunc {
	return func(r *http.Request) string { return only(r.URL.Query()[name]) }
}

func only(values []string) string {
	if len(values) != 1 {
		return ""
	}
	return values[0]
}

// Transport is an [http.RoundTripper] that sends each request to the holder of its key, whatever host its URL names.
// During a hand-off it waits, as [Router.Call] does. It sends a request again only if no connection took it, or if the
// answer was a worker's 421.
type Transport struct {
	Router *Router
	Key    KeyFunc
	// Base makes each attempt. The default uses no proxy.
	Base http.RoundTripper
}

var defaultBase = newTransport(nil)

// Transport returns a [Transport] on this router.
func (r *Router) Transport(key KeyFunc) *Transport { return &Transport{Router: r, Key: key} }

// lentBody is a body that cannot be read twice. It notes whether an attempt has read any of it.
type lentBody struct {
	io.Reader
	wasRead *atomic.Bool
	close   func()
}

func (b lentBody) Read(into []byte) (int, error) {
	b.wasRead.Store(true)
	return b.Reader.Read(into)
}

func (b lentBody) Close() error {
	b.close()
	return nil
}

// RoundTrip implements [http.RoundTripper].
func (t *Transport) RoundTrip(in *http.Request) (response *http.Response, err error) {
	var kept []byte
	var isLent bool
	var wasRead atomic.Bool
	var borrowers sync.WaitGroup
	if in.Body != nil && in.Body != http.NoBody {
		defer func() {
			// A long body may still be on its way when the response starts.
			if !isLent || err != nil {
				in.Body.Close()
			} else {
				go func() { borrowers.Wait(); in.Body.Close() }()
			}
		}()
		if in.ContentLength <= 0 || in.ContentLength > maxKeptBody {
			isLent = true
		} else if kept, err = io.ReadAll(io.LimitReader(in.Body, in.ContentLength)); err != nil {
			return nil, err
		}
	}
	key, base, attempts := t.Key(in), t.Base, 0
	if key == "" {
		return nil, errorf(ErrInvalid, "the request has no key, or several")
	}
	if base == nil {
		base = defaultBase
	}
	err = t.Router.Call(in.Context(), key, func(route Route) (err error) {
		out := in.Clone(in.Context())
		out.URL.Host, out.GetBody = route.Servers[attempts%len(route.Servers)], nil
		attempts++
		out.Header.Set(forwardedHeader, "1")
		switch {
		case wasRead.Load():
			return errorf(ErrUnavailable, "the shard moved, and the body is too long to send again; the request did not run")
		case isLent:
			borrowers.Add(1)
			out.Body = lentBody{in.Body, &wasRead, sync.OnceFunc(borrowers.Done)}
			out.Header.Set("Expect", "100-continue")
		case kept != nil:
			out.Body = io.NopCloser(bytes.NewReader(kept))
		}
		if response, err = base.RoundTrip(out); err != nil { //nolint:bodyclose // The caller's to close.
			return err
		}
		if response.StatusCode == http.StatusMisdirectedRequest && response.Header.Get(ranHeader) == "" {
			response.Body.Close()
			return ErrNotServing
		}
		response.Header.Del(ranHeader)
		return nil
	})
	if err != nil {
		return nil, err
	}
	return response, nil
}

type guardKey struct{}

// GuardFrom returns the guard that [Worker.Middleware] holds for a request. It panics for any other context.
func GuardFrom(ctx context.Context) *Guard { return ctx.Value(guardKey{}).(*Guard) }

// Middleware lets a request reach its handler only under a [Guard] for its key. The request's context then also ends with
// the shard's. Any other request is forwarded through transport to the holder, over TLS if it came that way.
//
// It answers 400 for no key and 404 for an unknown name. 503 means that the request did not run, and 502 that it may have.
func (w *Worker) Middleware(transport *Transport) func(http.Handler) http.Handler {
	forward := &httputil.ReverseProxy{
		Transport: transport,
		Rewrite: func(r *httputil.ProxyRequest) {
			r.SetXForwarded()
			r.Out.URL.Scheme, r.Out.URL.RawQuery = r.Out.Header.Get("X-Forwarded-Proto"), r.In.URL.RawQuery
		},
		ErrorHandler: refuse,
	}
	return func(next http.Handler) http.Handler {
		return http.HandlerFunc(func(response http.ResponseWriter, r *http.Request) {
			key, isForwarded := transport.Key(r), r.Header.Get(forwardedHeader) != ""
			if key == "" {
				http.Error(response, "the request has no key, or several", http.StatusBadRequest)
				return
			}
			guard, err := w.Guard(key)
			if err != nil && isForwarded {
				arrival, cancel := context.WithTimeout(r.Context(), arrivalWait)
				guard, err = w.WaitGuard(arrival, key)
				cancel()
			}
			switch {
			case err == nil:
				defer guard.Done()
				ctx, cancel := context.WithCancelCause(context.WithValue(r.Context(), guardKey{}, &guard))
				defer cancel(nil)
				shard := guard.Context()
				defer context.AfterFunc(shard, func() { cancel(context.Cause(shard)) })()
				if isForwarded {
					response.Header().Set(ranHeader, "1")
				}
				next.ServeHTTP(response, r.WithContext(ctx))
			case isForwarded:
				http.Error(response, "this worker does not serve the key's shard; the request did not run", http.StatusMisdirectedRequest)
			default:
				forward.ServeHTTP(response, r)
			}
		})
	}
}

func refuse(response http.ResponseWriter, _ *http.Request, err error) {
	switch {
	case errors.Is(err, ErrInvalid):
		http.Error(response, err.Error(), http.StatusBadRequest)
	case errors.Is(err, ErrNotFound):
		http.Error(response, err.Error(), http.StatusNotFound)
	case errors.Is(err, ErrUnavailable):
		response.Header().Set("Retry-After", "1")
		http.Error(response, "no holder took the request, so it did not run", http.StatusServiceUnavailable)
	default:
		http.Error(response, "the holder did not answer; the request may have run", http.StatusBadGateway)
	}
}
