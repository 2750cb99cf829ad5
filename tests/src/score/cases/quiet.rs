//! Connections that look like waits, on a healthy host. Their clients come after the calm interval, so
//! that no past excuses them.

use anyhow::Result;

use super::{Case, Plan};
use crate::score::expected::Expected;
use crate::score::meter::Pace::{Closed, Open};
use crate::score::programs::tell;
use crate::score::stage::Stage;

const QUIET: &str = "quiet_connections";

/// The p99 of a service that is well.
const REQUEST_S: f64 = 0.15;

pub fn blocking_pops() -> Case {
    Case::new(Expected::healthy("blpop"), |stage| {
        let port = stage.redis("redis")?;
        let plan = Plan::served_within(stage.probe_redis(port)?, REQUEST_S);
        stage.workload("blpop")?;
        Ok(plan.then(move |stage| stage.quiet_client("blpop", port)))
    })
    .in_group(QUIET)
    .fitted()
}

/// As Kafka's consumers do.
pub fn long_fetches() -> Case {
    Case::new(Expected::healthy("fetch"), |stage| served_beside(stage, &["fetch"]))
        .in_group(QUIET)
        .fitted()
}

/// Idle HTTP/2 and WebSocket connections, and TCP keepalives.
pub fn idle_connections() -> Case {
    Case::new(Expected::healthy("server"), |stage| {
        served_beside(stage, &["http2", "websocket", "keepalive"])
    })
    .in_group(QUIET)
    .fitted()
}

/// Server-sent events, a log, and a bulk download.
pub fn one_way_streams() -> Case {
    Case::new(Expected::healthy("server"), |stage| {
        served_beside(stage, &["events", "log", "download"])
    })
    .in_group(QUIET)
    .fitted()
}

/// Its replies have always taken 50 ms, and its callers come to be four times as many.
pub fn slow_by_nature() -> Case {
    Case::new(Expected::healthy("reports"), |stage| {
        let port = stage.java("reports", None)?;
        tell(port, "/report")?;
        let users = stage.calls("users", Open(20.0, 8), &format!("http {port} /report"))?;
        let call = format!("http {port} /report");
        Ok(Plan::served_within(users, 2.0 * REQUEST_S)
            .then(move |stage| stage.calls("more-users", Closed(3), &call).map(drop)))
    })
    .in_group(QUIET)
    .fitted()
}

/// Each kind of client has a workload of that name.
fn served_beside(stage: &mut Stage, kinds: &'static [&str]) -> Result<Plan> {
    let port = stage.quiet_server("server")?;
    let users = stage.calls("users", Open(20.0, 2), &format!("http {port} /"))?;
    let start =
        move |stage: &mut Stage| kinds.iter().try_for_each(|kind| stage.quiet_client(kind, port));
    Ok(Plan::served_within(users, REQUEST_S).then(start))
}
