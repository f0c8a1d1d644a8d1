#!/bin/sh
# Running daemons are left alone, until the operator runs `ipoibd restart`.
if [ -d /run/systemd/system ]; then
	systemctl daemon-reload || true
fi
