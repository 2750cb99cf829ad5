//! A CPU quota, on the subject or on one that it talks to.

use super::{Case, Plan};
use crate::score::expected::{Detail, Expected, QUOTA_FILES};
use crate::score::meter::Pace::Open;
use crate::score::programs::SLOW_COMMAND;
use crate::score::stage::set_up_beforehand;

const QUOTAS: &str = "quotas";

/// Its bursts delay two others a little, which is no reason to give it less.
pub fn throttled_pod_among_others() -> Case {
    let expected = Expected::cause("pod", &["quota"]).limit("pod", QUOTA_FILES).may_blame("pod");
    Case::new(expected.server("cache").server("web"), |stage| {
        stage.redis_with_client("cache", "client")?;
        stage.node_with_users("web", 0.1)?;
        let work = stage.calls("pod", Open(200.0, 4), "burn 5000")?;
        Ok(Plan::fault(work, |stage| stage.workload("pod")?.limit_cpu(0.7)))
    })
    .fitted()
}

pub fn own_quota() -> Case {
    Case::new(Expected::cause("api", &["quota"]).limit("api", QUOTA_FILES), |stage| {
        let users = stage.node_with_users("api", 0.15)?;
        Ok(Plan::fault(users, |stage| stage.workload("api")?.limit_cpu(0.08)))
    })
    .in_group(QUOTAS)
    .fitted()
}

/// A sidecar uses up the pod's quota. It is throttled too, so it may be listed.
pub fn shared_quota() -> Case {
    let expected = Expected::cause("pod/app", &["quota"]).limit("pod", QUOTA_FILES);
    Case::new(expected.culprit("pod/sidecar").may_restrain("pod/sidecar"), |stage| {
        let users = stage.node_with_users("pod/app", 0.1)?;
        stage.workload("pod")?.limit_cpu(0.4)?;
        set_up_beforehand("stress-ng")?;
        Ok(Plan::fault(users, |stage| stage.start("pod/sidecar", "stress-ng -q --cpu 1")))
    })
    .in_group(QUOTAS)
    .fitted()
}

pub fn client_of_a_throttled_server() -> Case {
    let expected = Expected::cause("client", &["dependency"]).culprit("redis");
    Case::new(expected.with(Detail::Root("redis", "quota")), |stage| {
        let port = stage.redis("redis")?;
        let client =
            stage.calls("client", Open(200.0, 2), &format!("redis {port} {SLOW_COMMAND}"))?;
        let probe = stage.probe_redis(port)?;
        Ok(Plan::fault(client, |stage| stage.workload("redis")?.limit_cpu(0.03)).awaiting(probe))
    })
    .in_group(QUOTAS)
    .fitted()
}

/// The server is healthy, and its other caller is served as ever.
pub fn server_of_a_throttled_client() -> Case {
    Case::new(Expected::unharmed("redis"), |stage| {
        let port = stage.redis("redis")?;
        let cronjob =
            stage.calls("cronjob", Open(1500.0, 1), &format!("redis {port} INCR visits"))?;
        let promise = Some((stage.probe_redis(port)?, 0.1));
        let throttle = Plan::fault(cronjob, |stage| stage.workload("cronjob")?.limit_cpu(0.01));
        Ok(Plan { promise, ..throttle })
    })
    .in_group(QUOTAS)
    .fitted()
}
