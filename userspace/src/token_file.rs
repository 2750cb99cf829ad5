//! Finds and reads the file that holds the token for the history.

use std::env;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use cgmeter_export::settings_file;
use cgmeter_store::{Credential, Token};
use log::{debug, warn};

/// Where the package and the chart keep their token.
const USUAL_PATH: &str = "/etc/cgmeter/token";

/// The name under which the unit has systemd pass that file to the agent, whose user may not open it.
const SYSTEMD_CREDENTIAL: &str = "cgmeter-token";

pub struct TokenFile {
    pub path: PathBuf,
    pub token: Token,
}

/// The agent's token: that of `--token-file`, or else the one that systemd has passed.
pub fn of_agent(given: Option<&Path>) -> Result<Option<TokenFile>> {
    if let Some(path) = given {
        let token = read(path).context("--token-file")?;
        return Ok(Some(TokenFile { path: path.to_owned(), token }));
    }
    let Some(folder) = env::var_os("CREDENTIALS_DIRECTORY") else { return Ok(None) };
    let path = Path::new(&folder).join(SYSTEMD_CREDENTIAL);
    if !path.exists() {
        return Ok(None);
    }
    // Nobody asked for this token, so the lack of it does not stop the agent.
    let token = read(&path).inspect_err(|err| {
        warn!("no reader gets processes or stacks, as {USUAL_PATH} is missing or wrong: {err:#}");
    });
    Ok(token.ok().map(|token| TokenFile { path, token }))
}

/// A reader's token: that of `--token-file`, or else this host's, if the user may read it.
pub fn of_reader(given: Option<&Path>) -> Result<Credential> {
    if let Some(path) = given {
        return read(path).map(Credential::Given).context("--token-file");
    }
    let found = read(USUAL_PATH.as_ref()).inspect_err(|err| debug!("using no token: {err:#}"));
    Ok(found.map(Credential::Found).unwrap_or_default())
}

pub fn read(path: &Path) -> Result<Token> {
    let text = settings_file::read(path)?;
    Token::parse(&text).with_context(|| format!("{} holds no token", path.display()))
}

#[cfg(test)]
mod tests {
    use cgmeter_store::Access;

    use super::*;

    fn read_file_of(bytes: &[u8]) -> Result<Token, String> {
        let file = tempfile::NamedTempFile::new().unwrap();
        std::fs::write(&file, bytes).unwrap();
        read(file.path()).map_err(|err| format!("{err:#}"))
    }

    #[test]
    fn a_token_is_the_same_however_an_editor_saved_it() {
        for text in ["a+B/9=", "a+B/9=\n", "a+B/9=\r\n", "\u{feff}a+B/9=\r\n", " a+B/9= \n\n"] {
            let token = read_file_of(text.as_bytes()).unwrap();
            let access = token.check("Bearer a+B/9=", "", "127.0.0.1:1".parse().unwrap());
            assert_eq!(access, Ok(Access::Full), "{text:?}");
        }
    }

    #[test]
    fn what_is_no_token_is_refused_and_not_quoted() {
        let too_long = "hunter2".repeat(1000);
        for (bytes, cause) in [
            (&b""[..], "it is empty"),
            (b"\xef\xbb\xbf\r\n", "it is empty"),
            (b"hunter2\nhunter3\n", "one line"),
            (b"Bearer hunter2", "no blanks"),
            (b"\xff\xfehunter2", "UTF-8"),
            (too_long.as_bytes(), "at most"),
        ] {
            let error = read_file_of(bytes).err().unwrap();
            assert!(error.contains(cause) && !error.contains("hunter"), "{error}");
        }
    }
}
