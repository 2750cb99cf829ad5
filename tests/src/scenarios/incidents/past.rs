//! What the agent does by itself, with nobody asking.

use std::thread::sleep;
use std::time::Duration;

use anyhow::{Result, ensure};

use super::looks::is_looking;
use super::{Siblings, agent, ask, run, shell};
use crate::agent::Agent;
use crate::cgroup::Cgroup;
use crate::wait_until;

/// Two incidents at once, which are shorter than an interval. The culprits are gone when `why` is asked.
pub fn over_before_anyone_asks() -> Result<()> {
    let db = Cgroup::fresh()?;
    let backup = Cgroup::fresh()?;
    let siblings = Siblings::start("/dev/vda")?;
    shell("mkdir -m 777 /tmp/open")?;
    let reader = run(&db, "seek /dev/vdc")?;
    let running =
        Agent::start(&mut agent("run --listen 127.0.0.1:0 --record /tmp/open/recording"))?;
    // The reader's ordinary stalls get their look first.
    sleep(Duration::from_secs(4));
    let culprits = (run(&backup, "seek /dev/vdc --threads 24")?, siblings.grow()?);
    sleep(Duration::from_secs(7));
    drop(culprits);
    sleep(Duration::from_secs(11));
    let from = format!("--since 8h --from {}", running.address()?);
    let answer = ask(&format!("{} {from}", db.path))?.is("disk", Some(&backup))?;
    answer.require("a warning", answer.0["notes"].to_string().contains("of the 8h asked for"))?;
    ask(&format!("{} {from}", siblings.reader.path))?.is("memory", Some(&siblings.sibling))?;

    // The same from disk, with the agent killed and the cgroups gone.
    let cases = [(&db, "disk", &backup), (&siblings.reader, "memory", &siblings.sibling)];
    let cases = cases
        .map(|(victim, verdict, culprit)| (victim.path.clone(), verdict, culprit.path.clone()));
    drop((running, reader, db, backup, siblings));
    for (victim, verdict, culprit) in cases {
        let answer = ask(&format!("{victim} --since 8h --from /tmp/open/recording"))?;
        answer.require(
            verdict,
            answer.0["verdict"] == verdict && answer.0["culprit"]["cgroup"] == *culprit,
        )?;
    }
    Ok(())
}

/// An idle host gets no closer look. A stall gets a whole one, and after that only brief ones.
pub fn looks_are_brief() -> Result<()> {
    let reader = Cgroup::fresh()?;
    let flags = format!("--listen 127.0.0.1:0 --include {}", reader.path);
    let running = Agent::start(&mut agent(&format!("run {flags}")))?;
    let fifths_looking_in = |seconds: u32| {
        let mut fifths = 0;
        for _ in 0..5 * seconds {
            sleep(Duration::from_millis(200));
            fifths += u32::from(is_looking(&running)?);
        }
        anyhow::Ok(fifths)
    };
    ensure!(fifths_looking_in(3)? == 0, "it is taking a closer look");
    let _load = run(&reader, "seek /dev/vdc")?;
    wait_until("a closer look", || is_looking(&running))?;
    wait_until("its end", || Ok(!is_looking(&running)?))?;
    // A brief look is under three fifths of a second, and a whole one is eleven.
    let fifths = fifths_looking_in(6)?;
    ensure!(fifths <= 4, "it looked for {fifths} fifths of a second");
    running.stop()?;
    Ok(())
}
