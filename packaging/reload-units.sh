#!/bin/sh
# Running daemons are left alone: a restart would take their links down.
if [ -d /run/systemd/system ]; then
	systemctl daemon-reload || true
fi
