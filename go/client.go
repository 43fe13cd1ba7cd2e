package shardwright

import (
	"cmp"
	"context"
	"crypto/tls"
	"crypto/x509"
	"log/slog"
	"net"
	"net/http"
	"net/url"
	"os"
	"path/filepath"
	"strings"
	"sync/atomic"
	"time"
)

// ClientConfig says how to reach a controller. Only Endpoints is needed.
type ClientConfig struct {
	// Endpoints are its nodes, each as HOST:PORT. With https:// before one, all get TLS.
	Endpoints []string
	Token     string
	// TokenFile is read again whenever the controller refuses the token.
	TokenFile string
	// TLS, if not nil, is used for every node.
	TLS *tls.Config
	// Timeout is how long a call keeps trying, unless its context ends sooner. The default is 10 s.
	Timeout time.Duration
	// Logger is for routers and workers. The default is [slog.Default].
	Logger *slog.Logger
}

// Client calls one controller. It tries each node in turn, and a change runs at most once however often it is tried.
// It is safe for concurrent use, as is everything that it returns.
type Client struct {
	nodes     []string
	pingers   map[string]*pinger // By HOST:PORT.
	current   atomic.Uint32
	token     atomic.Pointer[string]
	tokenFile string
	timeout   time.Duration
	http      *http.Transport
	log       *slog.Logger
}

// NewClient sends no request.
func NewClient(config ClientConfig) (*Client, error) {
	c := &Client{
		pingers:   map[string]*pinger{},
		tokenFile: config.TokenFile,
		timeout:   cmp.Or(config.Timeout, 10*time.Second),
		http:      newTransport(config.TLS),
		log:       cmp.Or(config.Logger, slog.Default()),
	}
	schemes := map[string]bool{"https": config.TLS != nil}
	for _, endpoint := range config.Endpoints {
		scheme, address, found := strings.Cut(strings.TrimRight(strings.TrimSpace(endpoint), "/"), "://")
		if !found {
			scheme, address = "", scheme
		}
		if scheme, address = strings.ToLower(scheme), strings.TrimSpace(address); scheme == "" && address == "" {
			continue
		}
		parsed, err := url.Parse("//" + address)
		if err != nil || parsed.Host != address || parsed.Port() == "" || scheme != "" && scheme != "http" && scheme != "https" {
			return nil, errorf(ErrInvalid, "the endpoint %q is not HOST:PORT", endpoint)
		}
		schemes[scheme] = true
		c.nodes = append(c.nodes, address)
	}
	if len(c.nodes) == 0 {
		return nil, errorf(ErrInvalid, "no endpoint was given")
	}
	if schemes["http"] && schemes["https"] {
		return nil, errorf(ErrInvalid, "an endpoint is http://, and the others are to have TLS")
	}
	for i, address := range c.nodes {
		if c.nodes[i] = "http://" + address; schemes["https"] {
			c.nodes[i] = "https://" + address
		}
		c.pingers[address] = &pinger{url: c.nodes[i] + "/healthz", http: c.http, waiting: map[context.Context]context.CancelCauseFunc{}}
	}
	if c.tokenFile != "" {
		return c, c.readToken()
	}
	return c, c.setToken(config.Token)
}

// newTransport uses no proxy from the environment, because it is for addresses within a deployment.
func newTransport(config *tls.Config) *http.Transport {
	return &http.Transport{
		DialContext:           (&net.Dialer{Timeout: defaultAttempt}).DialContext,
		TLSClientConfig:       config,
		MaxIdleConnsPerHost:   64,
		IdleConnTimeout:       20 * time.Second,
		ExpectContinueTimeout: time.Second,
		DisableCompression:    true,
	}
}

// MapFromEnv returns the map that SHARDWRIGHT_MAP names, on the controller that the shardwright command would reach.
// It also reads SHARDWRIGHT_ENDPOINTS, _TOKEN, _TOKEN_FILE, _TLS_CA and _SECRETS_DIR.
func MapFromEnv() (*Map, error) {
	env := func(name string) string { return strings.TrimSpace(os.Getenv("SHARDWRIGHT_" + name)) }
	config := ClientConfig{
		Endpoints: strings.Split(cmp.Or(env("ENDPOINTS"), "127.0.0.1:7400"), ","),
		Token:     env("TOKEN"),
		TokenFile: env("TOKEN_FILE"),
	}
	authority := env("TLS_CA")
	if directory := env("SECRETS_DIR"); directory != "" {
		authority = cmp.Or(authority, filepath.Join(directory, "ca.pem"))
		if config.Token == "" {
			config.TokenFile = cmp.Or(config.TokenFile, filepath.Join(directory, "token"))
		}
	}
	if authority != "" {
		pem, err := os.ReadFile(authority)
		if err != nil {
			return nil, errorf(ErrInvalid, "cannot read the certificate authority: %w", err)
		}
		if config.TLS = (&tls.Config{RootCAs: x509.NewCertPool()}); !config.TLS.RootCAs.AppendCertsFromPEM(pem) {
			return nil, errorf(ErrInvalid, "%s holds no PEM certificate", authority)
		}
	}
	client, err := NewClient(config)
	if err != nil {
		return nil, err
	}
	return client.Map(cmp.Or(env("MAP"), "default")), nil
}

// Map returns a handle on a map. It sends no request.
func (c *Client) Map(name string) *Map {
	return &Map{client: c, path: "maps/" + url.PathEscape(name)}
}

// CreateMap creates a map, and returns a handle on it.
func (c *Client) CreateMap(ctx context.Context, spec MapSpec) (*Map, error) {
	if err := c.call(ctx, request{method: http.MethodPost, path: "maps", body: spec, once: true}, nil); err != nil {
		return nil, err
	}
	return c.Map(spec.Name), nil
}

// Maps lists the maps that the token may read.
func (c *Client) Maps(ctx context.Context) ([]MapInfo, error) {
	var reply struct{ Maps []MapInfo }
	err := c.call(ctx, request{method: http.MethodGet, path: "maps"}, &reply)
	return reply.Maps, err
}
