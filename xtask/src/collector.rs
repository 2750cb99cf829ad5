//! The OpenTelemetry Collector. No archive has it built, but Debian has its core as Go source.

use std::path::PathBuf;

use anyhow::Result;
use xshell::{Shell, cmd};

use crate::cache;
use crate::debian::Archive;

pub fn built(sh: &Shell) -> Result<PathBuf> {
    let dir = cache::entry("collector", |dir| {
        let archive = Archive::open(sh, "sid", "amd64")?;
        let root = sh.create_temp_dir()?;
        let needed = archive.needed_by(sh, &["golang-opentelemetry-collector-dev", "golang-go"])?;
        let of_go = needed.iter().map(String::as_str).filter(|name| name.starts_with("golang"));
        archive.unpack(sh, &Vec::from_iter(of_go), root.path())?;
        let root = root.path();
        let go = root.join("usr/lib/go");
        sh.write_file(root.join("main.go"), include_str!("collector.go"))?;
        let build = cmd!(sh, "{go}/bin/go build -o {dir}/collector {root}/main.go");
        let build = build.env("GOROOT", &go).env("GOPATH", root.join("usr/share/gocode"));
        let build = build.env("GOCACHE", root.join("cache"));
        Ok(build.env("GO111MODULE", "off").env("CGO_ENABLED", "0").run()?)
    })?;
    Ok(dir.join("collector"))
}
