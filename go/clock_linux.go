package shardwright

import (
	"syscall"
	"time"
	"unsafe"
)

const clockBoottime = 7

// uptime reads a clock that keeps counting while the machine is suspended. The time package's does not.
func uptime() time.Duration {
	var now syscall.Timespec
	if _, _, errno := syscall.RawSyscall(syscall.SYS_CLOCK_GETTIME, clockBoottime, uintptr(unsafe.Pointer(&now)), 0); errno != 0 {
		panic("shardwright: cannot read CLOCK_BOOTTIME: " + errno.Error())
	}
	return time.Duration(now.Nano())
}
