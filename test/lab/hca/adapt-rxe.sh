#!/bin/bash
# SPDX-License-Identifier: GPL-2.0
# Edits a copy of Linux's rxe driver, in the current folder, so that it calls
# the InfiniBand link layer in lab_*.c. An edit that finds nothing is an error.
set -euo pipefail

edit() {
	local before
	before=$(<"$1")
	sed -i -E "$2" "$1"
	if [[ $before == "$(<"$1")" ]]; then
		echo "adapt-rxe.sh: this edit no longer fits $1: $2" >&2
		exit 1
	fi
}

edit rxe.h '/^#include "rxe_loc.h"/a #include "lab_hooks.h"'

# There is no Ethernet device underneath.
edit rxe.c 's/rxe->ndev->dev_addr/lab_no_mac/; /rdma_link_(un)?register|MODULE_ALIAS_RDMA/d'
edit rxe_verbs.c 's/rxe->ndev->dev_addr/lab_no_mac/'
edit rxe_verbs.c 's/ib_device_set_netdev\(.*\)/lab_finish_device(rxe)/'
edit rxe_verbs.c '/rxe_icrc_init/,+2d; /\.enable_driver|\.device_group/d'
edit rxe_mcast.c 's/dev_mc_(add|del)\(.*\)/0/'
edit rxe_resp.c 's/is_vlan_dev\(skb->dev\)/false/'

# QP0 is a second management queue pair, handled like QP1.
edit rxe_loc.h 's/return (qp->ibqp.qp_type);/return \1 == IB_QPT_SMI ? IB_QPT_GSI : \1;/'
edit rxe_loc.h 's/mask\[qp->ibqp.qp_type\]/mask[qp_type(qp)]/'
edit rxe_qp.c '/^int rxe_qp_chk_init/,/^}/s/case IB_QPT_GSI:/case IB_QPT_SMI: &/'
edit rxe_qp.c '/^static void rxe_qp_init_misc/,/^}/s/default:/case IB_QPT_SMI: lab_adopt_qp0(qp); break; &/'

# Receive completions carry the LID, the SL and whether there was a GRH.
edit rxe_resp.c '/^static enum resp_states do_complete/,/^}/s/qp->resp.wqe = NULL;/& lab_finish_wc(qp, pkt, \&cqe);/'

# A QP on a shared receive queue reports its last WQE, as hardware does.
# IPoIB waits for that event before it frees a connection.
edit rxe_verbs.h '/need_req_skb;/a bool lab_last_wqe_reported;'
edit rxe_resp.c 's/^\t\tcase RESPST_(EXIT|RESET):/& lab_report_last_wqe(qp);/'

# Hardware's retry rules: 7 is not "for ever", and the oldest outstanding
# packet gets a full timeout. IPoIB allows no retries, so an early one is fatal.
edit rxe_comp.c 's/qp->comp.retry_cnt != 7/true/'
edit rxe_req.c 's/!timer_pending\(&qp->retrans_timer\)/(& || psn_compare(pkt->psn, qp->comp.psn) <= 0)/'
