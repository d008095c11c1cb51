// Makes a System V message queue, and removes it when the file `done` appears.
package main

import (
	"os"
	"syscall"
	"time"
)

func main() {
	queue, _, _ := syscall.Syscall(syscall.SYS_MSGGET, 0, 0o600, 0)
	os.WriteFile("ready", nil, 0o600)
	for _, err := os.Stat("done"); err != nil; _, err = os.Stat("done") {
		time.Sleep(10 * time.Millisecond)
	}
	syscall.Syscall(syscall.SYS_MSGCTL, queue, 0, 0)
}
