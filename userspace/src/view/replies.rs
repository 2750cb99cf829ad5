//! Who waits for whom, as every view names it, and as JSON.

use cgmeter_model::{Awaited, Field, Peer, Replies, Row, ThreadTime, Waits, Workload, seconds};
use serde_json::{Value, json};

use super::json::{NameOf, merge};

/// `title` names a workload.
pub fn peer_name(peer: &Peer, title: impl FnOnce(&Workload) -> String) -> String {
    match peer {
        Peer::Workload(workload) => title(workload),
        Peer::Address(address) => address.to_string(),
        Peer::Others => "other peers".to_owned(),
    }
}

/// The `replies` of a row that they were measured for.
pub fn to_json(row: &Row, name_of: NameOf) -> Value {
    let none = Replies::default();
    let Replies { owed, unaccepted_ns, awaited, threads, .. } =
        row.details.replies.as_deref().unwrap_or(&none);
    let mut object = json!({
        "owed_s": seconds(row.usage.or_zero(Field::ReplyOwedNs)),
        "waited_s": seconds(row.usage.or_zero(Field::ReplyWaitNs)),
        "unaccepted_s": seconds(*unaccepted_ns),
        "listen_drops": row.usage.or_zero(Field::ListenDrops),
        "retransmits": row.usage.or_zero(Field::Retransmits),
    });
    merge(&mut object, parts_json(owed));
    object["awaited"] = awaited.iter().map(|awaited| awaited_json(awaited, name_of)).collect();
    object["threads"] = threads.iter().map(threads_json).collect();
    object
}

fn awaited_json(awaited: &Awaited, name_of: NameOf) -> Value {
    let workload = awaited.peer.workload();
    let is_tcp = awaited.rtt.get().is_some() || awaited.retransmits != 0;
    let mut object = json!({
        "peer": awaited.peer.address(),
        "cgroup": workload.and_then(|workload| workload.path()).map(ToString::to_string),
        "name": workload.map(|workload| name_of(workload)),
        "seconds": seconds(awaited.waits.ns),
        "rtt_s": awaited.network_rtt_ns().map(seconds),
        "retransmits": is_tcp.then_some(awaited.retransmits),
        "full_s": seconds(awaited.full_ns),
    });
    merge(&mut object, parts_json(&awaited.waits));
    object
}

fn parts_json(waits: &Waits) -> Value {
    json!({
        "reply_s": waits.reply.get().map(seconds),
        "unread_s": seconds(waits.unread_ns),
        "idle_s": seconds(waits.idle_ns),
        "network_s": seconds(waits.network_ns),
        "held_s": seconds(waits.held_ns),
    })
}

fn threads_json(ThreadTime { name, call, ns, .. }: &ThreadTime) -> Value {
    json!({ "name": (!name.is_empty()).then_some(name), "call": call, "seconds": seconds(*ns) })
}
