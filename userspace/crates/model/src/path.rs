//! A cgroup's path. It is only a label: a later cgroup may have the same one.

use std::ffi::OsStr;
use std::fmt;
use std::hash::{BuildHasher, Hash, Hasher, RandomState};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::sync::{Arc, LazyLock};

use serde::{Deserialize, Serialize};
use serde_bytes::ByteBuf;

/// The bytes from the hierarchy's root. Whoever made the cgroup chose them, so they
/// need not be UTF-8.
#[derive(Clone, Debug, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(from = "ByteBuf", into = "ByteBuf")]
pub struct CgroupPath {
    bytes: Arc<[u8]>,
    /// The hash is computed once, as paths are long and each is looked up a dozen times in an interval.
    hash: u64,
}

impl CgroupPath {
    fn new(bytes: &[u8]) -> Self {
        static HASHER: LazyLock<RandomState> = LazyLock::new(RandomState::new);
        Self { bytes: bytes.into(), hash: HASHER.hash_one(bytes) }
    }

    pub fn root() -> Self {
        Self::new(b"/")
    }

    pub fn is_root(&self) -> bool {
        *self.bytes == *b"/"
    }

    pub fn join(&self, name: &[u8]) -> Self {
        Self::new(&[self.bytes.strip_suffix(b"/").unwrap_or(&self.bytes), b"/", name].concat())
    }

    pub fn as_bytes(&self) -> &[u8] {
        &self.bytes
    }

    pub fn as_path(&self) -> &Path {
        OsStr::from_bytes(&self.bytes).as_ref()
    }

    /// Its directory, in a hierarchy that is mounted at `mount`.
    pub fn below(&self, mount: &Path) -> PathBuf {
        mount.join(OsStr::from_bytes(&self.bytes[1..]))
    }

    /// This cgroup and each one above it, except the root.
    pub fn ancestors(&self) -> impl Iterator<Item = Self> {
        let below_root = self.as_path().ancestors().filter(|path| path.parent().is_some());
        below_root.map(|path| Self::new(path.as_os_str().as_bytes()))
    }

    /// Whether `other` is this cgroup or below it.
    pub fn contains(&self, other: &Self) -> bool {
        other.as_path().starts_with(self.as_path())
    }

    /// The last component, as text.
    pub fn name(&self) -> String {
        match self.bytes.rsplit(|byte| *byte == b'/').next() {
            None | Some([]) => "root".to_owned(),
            Some(name) => text(name).to_string(),
        }
    }
}

impl PartialEq for CgroupPath {
    fn eq(&self, other: &Self) -> bool {
        self.hash == other.hash
            && (Arc::ptr_eq(&self.bytes, &other.bytes) || self.bytes == other.bytes)
    }
}

impl Hash for CgroupPath {
    fn hash<H: Hasher>(&self, state: &mut H) {
        state.write_u64(self.hash);
    }
}

impl fmt::Display for CgroupPath {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        text(&self.bytes).fmt(f)
    }
}

/// Bytes that are not UTF-8 appear as `\xNN`. A name whose own text could be mistaken for that has
/// the backslashes in question written as `\x5c`, so no two names look alike. systemd's escapes,
/// such as `\x2d` or `\xc3\xa9`, cannot be mistaken and stay as they are.
fn text(path: &[u8]) -> impl fmt::Display {
    fmt::from_fn(|f| {
        for name in path.split_inclusive(|byte| *byte == b'/') {
            let is_ambiguous = is_ambiguous(name);
            for chunk in name.utf8_chunks() {
                let mut parts = chunk.valid().split('\\');
                f.write_str(parts.next().unwrap_or_default())?;
                for part in parts {
                    let needs_escape = is_ambiguous && escaped(part.as_bytes()).is_some();
                    write!(f, "{}{part}", if needs_escape { r"\x5c" } else { r"\" })?;
                }
                write!(f, "{}", chunk.invalid().escape_ascii())?;
            }
        }
        Ok(())
    })
}

/// Whether the name is not UTF-8, or reads like the text of one that has been escaped.
fn is_ambiguous(name: &[u8]) -> bool {
    if !name.contains(&b'\\') {
        return false;
    }
    let mut parts = name.split(|byte| *byte == b'\\');
    let mut unescaped = parts.next().unwrap_or_default().to_vec();
    for part in parts {
        match escaped(part) {
            Some((b'\\', rest)) if escaped(rest).is_some() => return true,
            Some((byte, rest)) => unescaped.extend([&[byte], rest].concat()),
            None => unescaped.extend([b"\\", part].concat()),
        }
    }
    str::from_utf8(name).is_err() || str::from_utf8(&unescaped).is_err()
}

/// `text` is what follows a backslash. If it starts like one of our own escapes, this gives the byte
/// that the escape would stand for, and the rest of the text.
fn escaped(text: &[u8]) -> Option<(u8, &[u8])> {
    let (digits, rest) = text.strip_prefix(b"x")?.split_at_checked(2)?;
    let byte = u8::from_str_radix(str::from_utf8(digits).ok()?, 16).ok()?;
    let is_ours = (byte == b'\\' || !byte.is_ascii()) && !digits.iter().any(u8::is_ascii_uppercase);
    is_ours.then_some((byte, rest))
}

impl From<ByteBuf> for CgroupPath {
    fn from(bytes: ByteBuf) -> Self {
        Self::new(&bytes)
    }
}

impl From<CgroupPath> for ByteBuf {
    fn from(path: CgroupPath) -> Self {
        Self::from(path.as_bytes())
    }
}

impl From<&str> for CgroupPath {
    fn from(path: &str) -> Self {
        Self::new(path.as_bytes())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn invalid_utf8_is_escaped_and_the_rest_is_kept() {
        let path = CgroupPath::root().join(b"caf\xc3\xa9 \"\xff\xfe");
        assert_eq!(path.to_string(), r#"/café "\xff\xfe"#);
    }

    #[test]
    fn systemd_s_escapes_stay_and_a_look_alike_of_ours_does_not() {
        let shown = |name: &str| CgroupPath::root().join(name.as_bytes()).name();
        for name in [r"a\x2db.slice", r"caf\xc3\xa9.service", r"label-a\x5cx20b.mount", r"\\x"] {
            assert_eq!(shown(name), name);
        }
        assert_eq!(shown(r"a\x2d\xff\xfe"), r"a\x2d\x5cxff\x5cxfe");
    }

    #[test]
    fn no_two_names_have_the_same_text() {
        let pieces: [&[u8]; 8] = [b"\\", b"x5c", b"xff", b"xc3", b"xa9", b"\xff", b"\xc3", b"\xa9"];
        let mut names = vec![Vec::new()];
        let mut texts = std::collections::HashMap::new();
        for _ in 0..6 {
            names =
                names.iter().flat_map(|name| pieces.map(|piece| [name, piece].concat())).collect();
            for name in &names {
                assert_eq!(texts.insert(text(name).to_string(), name.clone()), None, "{name:x?}");
            }
        }
    }
}
