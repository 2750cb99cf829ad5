//! Headless Chromium, driven over WebDriver.

use std::fs;
use std::path::Path;
use std::process::{Command, Stdio};

use anyhow::{Context, Result};
use base64::prelude::{BASE64_STANDARD, Engine};
use cgmeter_tests::host::free_address;
use cgmeter_tests::load::Process;
use cgmeter_tests::wait_for;
use serde_json::{Value, json};

use crate::lab;

const FLAGS: &str = "--headless --disable-gpu --disable-quic --no-first-run --disable-background-networking \
    --disable-component-update --disable-sync --window-size=1100,2200";

pub struct Browser {
    session_url: String,
    _driver: Process,
}

impl Browser {
    pub fn start() -> Result<Self> {
        let mut command = Command::new(lab::part("chromedriver")?);
        let address = free_address()?;
        command.arg(format!("--port={}", address.port())).stdout(Stdio::null());
        let driver = Process::spawn(&mut command)?;
        let mut args: Vec<_> = FLAGS.split(' ').collect();
        // Chromium refuses to start as root with its sandbox.
        if rustix::process::geteuid().is_root() {
            args.push("--no-sandbox");
        }
        let wanted = json!({"capabilities": {"alwaysMatch": {
            "goog:chromeOptions": {"args": args},
            "goog:loggingPrefs": {"browser": "ALL"},
        }}});
        wait_for("the driver", || Ok(ureq::get(format!("http://{address}/status")).call().ok()))?;
        let started = post(&format!("http://{address}/session"), wanted)?;
        let id = started["sessionId"].as_str().context("no session")?;
        Ok(Self { session_url: format!("http://{address}/session/{id}"), _driver: driver })
    }

    /// Opens a page with a colour scheme, which is `light` or `dark`.
    pub fn open(&self, file: &Path, scheme: &str) -> Result<()> {
        let features = json!({"features": [{"name": "prefers-color-scheme", "value": scheme}]});
        self.ask(
            "goog/cdp/execute",
            json!({"cmd": "Emulation.setEmulatedMedia", "params": features}),
        )?;
        self.ask("url", json!({"url": format!("file://{}", file.display())}))?;
        Ok(())
    }

    pub fn evaluate(&self, expression: &str) -> Result<Value> {
        self.ask("execute/sync", json!({"script": format!("return {expression}"), "args": []}))
    }

    /// The browser's log, which names whatever the page's content security policy blocked.
    pub fn log(&self) -> Result<Value> {
        self.ask("se/log", json!({"type": "browser"}))
    }

    pub fn screenshot(&self, png: &Path) -> Result<()> {
        let shot =
            self.ask("goog/cdp/execute", json!({"cmd": "Page.captureScreenshot", "params": {}}))?;
        let encoded = shot["data"].as_str().context("no picture")?;
        Ok(fs::write(png, BASE64_STANDARD.decode(encoded)?)?)
    }

    fn ask(&self, route: &str, body: Value) -> Result<Value> {
        post(&format!("{}/{route}", self.session_url), body)
    }
}

impl Drop for Browser {
    fn drop(&mut self) {
        // This ends Chromium. It fails only if Chromium has ended already.
        let _ = ureq::delete(&self.session_url).call();
    }
}

fn post(url: &str, body: Value) -> Result<Value> {
    let text = ureq::post(url).send(body.to_string())?.body_mut().read_to_string()?;
    Ok(serde_json::from_str::<Value>(&text)?["value"].take())
}
