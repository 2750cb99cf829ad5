//! `cgmeter doctor --verify`: checks our figures on this host, and prints the results.

use std::fmt::Write;
use std::process::ExitCode;
use std::time::Duration;

use anyhow::{Result, bail};
use cgmeter_collect::Settings;
use cgmeter_collect::probe::host;
use cgmeter_events::{Machine, Request};
use cgmeter_model::Buckets;
use cgmeter_model::text::escape_controls;
use serde_json::json;
use tokio::signal::unix::{SignalKind, signal};

use super::{BadSettings, StopSignals};
use crate::cli::{DoctorArgs, ReportFormat};
use crate::verify::{self, Check, Status};
use crate::view::figures::{count, duration, percent};

/// Coverage from this share up rounds to 100%, so the table does not mention it.
const FULL_COVERAGE: f64 = 0.995;

pub async fn verify(args: &DoctorArgs) -> Result<ExitCode> {
    super::doctor::silence_warnings();
    let resolver = args.measure.events.tables.resolver().map_err(BadSettings)?;
    let request = Request {
        events: &[verify::EVENTS.to_owned()],
        metrics: &[],
        presets: &[],
        progress: None,
    };
    let selection = resolver.select(&request).map_err(BadSettings)?.optional();
    let make_settings = || {
        let usual = args.measure.settings(&[], Duration::ZERO).map_err(BadSettings)?;
        anyhow::Ok(Settings {
            schema: selection.schema(Buckets::new(&[])?).into(),
            selection: selection.clone().into(),
            ..usual
        })
    };
    let settings = [make_settings()?, make_settings()?];

    let mut signals = StopSignals::listen()?;
    let mut hangup = signal(SignalKind::hangup())?;
    let checks = tokio::select! {
        checks = verify::run(settings, &resolver.machine) => checks?,
        _ = hangup.recv() => bail!("interrupted"),
        _ = signals.next() => bail!("interrupted"),
    };
    let text = match args.format {
        ReportFormat::Table => table(&checks)?,
        ReportFormat::Json => json_report(&checks, &resolver.machine)?,
    };
    signals.print_all(&text, args.format).await?;
    Ok(if has_passed(&checks) { ExitCode::SUCCESS } else { ExitCode::FAILURE })
}

/// A pass needs at least one check that is right, and none that is wrong.
fn has_passed(checks: &[Check]) -> bool {
    how_many(checks, Status::Wrong) == 0 && how_many(checks, Status::Ok) != 0
}

fn how_many(checks: &[Check], status: Status) -> usize {
    checks.iter().filter(|check| check.status == status).count()
}

fn table(checks: &[Check]) -> Result<String> {
    let mut out = String::new();
    let mut write_row = |[status, check, measured, allowed, detail]: [&str; 5]| {
        writeln!(
            out,
            "{status:<11}  {check:<24}  {measured:>8}  {allowed:<18}  {}",
            escape_controls(detail)
        )
    };
    write_row(["", "CHECK", "MEASURED", "ALLOWED", "AGAINST"])?;
    for Check { check, status, unit, measured, allowed, coverage, detail } in checks {
        let show = |value: f64| match *unit {
            "s" => duration((value * 1e9) as u64),
            "1" => percent(value.max(0.0)),
            _ => count(value as u64),
        };
        let status = match status {
            Status::Ok => "ok",
            Status::Wrong => "WRONG",
            Status::NotChecked => "not checked",
            Status::Measured => "measured",
        };
        let measured = measured.map_or("-".into(), show);
        let allowed = allowed.map_or("-".into(), |range| range.map(show).join(" to "));
        let mut detail = detail.to_string();
        if let Some(share) = *coverage
            && share < FULL_COVERAGE
        {
            write!(detail, " (counted {:.0}% of the time)", 100.0 * share)?;
        }
        write_row([status, check, &measured, &allowed, &detail])?;
    }
    let right = how_many(checks, Status::Ok);
    let wrong = how_many(checks, Status::Wrong);
    let unchecked = how_many(checks, Status::NotChecked);
    write!(out, "\n{right} right, {wrong} wrong, {unchecked} not checked.")?;
    if wrong != 0 {
        write!(out, " Please report this, with what `--format json` prints.")?;
    }
    Ok(out + "\n")
}

/// One object with all that a bug report needs, and nothing that names the host.
fn json_report(checks: &[Check], machine: &Machine) -> Result<String> {
    let report = json!({
        "cgmeter": env!("CARGO_PKG_VERSION"),
        "kernel": host::kernel_release(),
        "cpu": {
            "arch": std::env::consts::ARCH,
            "model": host::cpu_model(),
            "count": host::online_cpus()?.len(),
            "id": machine.cpuid,
            "cache_level": machine.cache_level(),
        },
        "passed": has_passed(checks),
        "checks": checks,
    });
    Ok(format!("{report:#}\n"))
}
