package shardwright

import (
	"context"
	"errors"
	"io"
	"net/http"
	"sync"
	"time"
)

const (
	pingInterval = time.Second
	pingTimeout  = 2500 * time.Millisecond
)

var errSilent = errors.New("the node has gone silent")

// pinger ends the requests that wait on a node which has stopped or is cut off. A long poll or a stream could not tell
// that from a node with no news.
type pinger struct {
	url  string
	http *http.Transport

	mu        sync.Mutex
	waiting   map[context.Context]context.CancelCauseFunc
	isPinging bool
}

// watch returns a context that also ends if the node goes silent. The caller must end ctx.
func (p *pinger) watch(ctx context.Context) context.Context {
	ctx, cancel := context.WithCancelCause(ctx)
	p.mu.Lock()
	defer p.mu.Unlock()
	p.waiting[ctx] = cancel
	context.AfterFunc(ctx, func() {
		p.mu.Lock()
		defer p.mu.Unlock()
		delete(p.waiting, ctx)
	})
	if !p.isPinging {
		p.isPinging = true
		time.AfterFunc(pingInterval, p.ping)
	}
	return ctx
}

func (p *pinger) ping() {
	p.mu.Lock()
	p.isPinging = len(p.waiting) > 0
	isNeeded := p.isPinging
	p.mu.Unlock()
	if !isNeeded {
		return
	}
	if p.isSilent() {
		p.mu.Lock()
		for _, cancel := range p.waiting {
			cancel(errSilent)
		}
		p.mu.Unlock()
	}
	time.AfterFunc(pingInterval, p.ping)
}

// isSilent takes any failure but a timeout for an answer, because the requests would have had one too.
func (p *pinger) isSilent() bool {
	ctx, cancel := context.WithTimeout(context.Background(), pingTimeout)
	defer cancel()
	out, err := http.NewRequestWithContext(ctx, http.MethodGet, p.url, nil)
	if err != nil {
		return false
	}
	response, err := p.http.RoundTrip(out)
	if err != nil {
		return ctx.Err() != nil
	}
	defer response.Body.Close()
	// A connection is used again only once its response has been read.
	_, _ = io.Copy(io.Discard, response.Body)
	return false
}
