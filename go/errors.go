package shardwright

import (
	"errors"
	"fmt"
)

// Code is the kind of a failed call, as in the HTTP API. Test for one with [errors.Is].
type Code string

// After any of these but ErrUnknown, nothing was changed.
const (
	ErrInvalid         Code = "invalid"
	ErrUnauthenticated Code = "unauthenticated"
	ErrForbidden       Code = "forbidden"
	ErrNotFound        Code = "not_found"
	ErrConflict        Code = "conflict"
	ErrVersionConflict Code = "version_conflict"
	ErrLeaseLost       Code = "lease_lost"
	ErrCompacted       Code = "compacted"
	ErrTooLarge        Code = "too_large"
	ErrOverloaded      Code = "overloaded"
	ErrUnavailable     Code = "unavailable"
	ErrUnknown         Code = "unknown" // The change may have been made, or still may be.
)

func (c Code) Error() string { return string(c) }

// Error is a failed call.
type Error struct {
	Code    Code   `json:"code"`
	Message string `json:"message"`
	Help    string `json:"help"` // What to do next, if the controller says.
	cause   error
}

func (e *Error) Error() string {
	if e.Help == "" {
		return "shardwright: " + e.Message
	}
	return fmt.Sprintf("shardwright: %s (%s)", e.Message, e.Help)
}

// Is reports whether target is the error's [Code].
func (e *Error) Is(target error) bool { return target == e.Code }

// Unwrap returns the error of the network or of the context, if one was the cause.
func (e *Error) Unwrap() error { return e.cause }

var (
	// ErrNotServing means that this worker may not serve the key now. The request should go to the shard's holder.
	ErrNotServing = errors.New("shardwright: this worker does not serve the shard")
	// ErrReleased is the [context.Cause] of a shard's context when the shard is given up in good order. When the lease
	// is in doubt, the cause is [ErrLeaseLost].
	ErrReleased = errors.New("shardwright: the shard was released")
)

func errorf(code Code, format string, args ...any) *Error {
	err := fmt.Errorf(format, args...)
	return &Error{Code: code, Message: err.Error(), cause: errors.Unwrap(err)}
}

// isTransient reports whether the same call may succeed later.
func isTransient(err error) bool {
	return errors.Is(err, ErrUnavailable) || errors.Is(err, ErrOverloaded) || errors.Is(err, ErrUnknown)
}
