//! Gets an answer from `why` that is about the staged workloads, and not about the hypervisor.

use anyhow::{Result, ensure};
use serde_json::Value;

use crate::host::Steal;
use crate::wait_for;

/// Repeats `ask`, which runs `why --format json`, while the hypervisor is rightly the worst cause.
///
/// That shows as the verdict `steal`, or as `unknown` for waits that steal can account for.
/// `/proc/stat` must confirm either. An answer that names a culprit is never asked again.
pub fn without_steal(mut ask: impl FnMut() -> Result<Value>) -> Result<Value> {
    wait_for("the hypervisor to leave the CPUs alone", || {
        let steal = Steal::start()?;
        let answer = ask()?;
        let lost_s = answer["causes"][0]["seconds"].as_f64().unwrap_or(0.0);
        let is_steal = answer["verdict"] == "steal";
        ensure!(!is_steal || lost_s <= steal.seconds()?, "/proc/stat has less steal than {answer}");
        let is_mostly_steal = steal.reported_s()? > 0.0 && steal.seconds()? >= lost_s / 2.0;
        if is_steal || (answer["verdict"] == "unknown" && is_mostly_steal) {
            println!("asking again, because of steal: {}", answer["summary"]);
            return Ok(None);
        }
        Ok(Some(answer))
    })
}
