//! The few calls of libvirt's RPC protocol that read domain statistics. The protocol is
//! stable, and speaking it keeps the binary static.

use std::collections::HashMap;
use std::io::{Read, Write};
use std::os::unix::net::UnixStream;
use std::path::Path;
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use bytes::Buf;

const PROGRAM: u32 = 0x2000_8086;
const VERSION: u32 = 1;
const HEADER_BYTES: usize = 28;
/// This is libvirt's own limit.
const MAX_MESSAGE_BYTES: usize = 32 << 20;

const TIMEOUT: Duration = Duration::from_secs(10);

#[derive(Clone, Copy)]
enum Procedure {
    ConnectOpen = 1,
    AuthList = 66,
    AuthPolkit = 70,
    GetAllDomainStats = 344,
}

pub struct Connection {
    socket: UnixStream,
    serial: u32,
}

#[derive(Debug, Default, PartialEq)]
pub struct Domain {
    /// A guest gets a new id each time that it starts.
    pub id: u32,
    pub name: String,
    /// The statistics, by the names that `virsh domstats` prints.
    pub numbers: HashMap<String, u64>,
    pub texts: HashMap<String, String>,
}

impl Connection {
    /// The connection is read-only, whichever socket this is.
    pub fn open(socket: &Path) -> Result<Self> {
        const POLKIT: u32 = 2;
        const READ_ONLY: u32 = 1;
        let socket = UnixStream::connect(socket)?;
        socket.set_read_timeout(Some(TIMEOUT))?;
        socket.set_write_timeout(Some(TIMEOUT))?;
        let mut connection = Self { socket, serial: 0 };

        let reply = connection.call(Procedure::AuthList, &[])?;
        let mut methods = Xdr(&reply);
        if methods.word()? != 0 && methods.word()? == POLKIT {
            connection.call(Procedure::AuthPolkit, &[])?;
        }
        // An optional string that is present, padded to whole words.
        let uri = [&words(&[1, 14])[..], b"qemu:///system\0\0", &words(&[READ_ONLY])].concat();
        connection.call(Procedure::ConnectOpen, &uri)?;
        Ok(connection)
    }

    /// The running domains. One that is busy with a job answers with what it has at hand.
    pub fn domains(&mut self) -> Result<Vec<Domain>> {
        const BALLOON_INTERFACE_BLOCK: u32 = 4 | 16 | 32;
        const ACTIVE_NOWAIT: u32 = 1 | 1 << 29;
        let request = words(&[0, BALLOON_INTERFACE_BLOCK, ACTIVE_NOWAIT]);
        let reply = self.call(Procedure::GetAllDomainStats, &request)?;
        let mut reply = Xdr(&reply);
        let domains: Result<_> = (0..reply.word()?).map(|_| reply.domain()).collect();
        domains.context("its answer is malformed")
    }

    fn call(&mut self, procedure: Procedure, arguments: &[u8]) -> Result<Vec<u8>> {
        const CALL: u32 = 0;
        const REPLY: u32 = 1;
        self.serial = self.serial.wrapping_add(1);
        let head = |kind| words(&[PROGRAM, VERSION, procedure as u32, kind, self.serial]);
        let length = words(&[(HEADER_BYTES + arguments.len()) as u32]);
        self.socket.write_all(&[&length, &head(CALL), &words(&[0]), arguments].concat())?;

        let mut header = [0; HEADER_BYTES];
        self.socket.read_exact(&mut header).context("it does not answer")?;
        let length = Xdr(&header).word()? as usize;
        let is_ours = header[4..24] == head(REPLY);
        ensure!(
            is_ours && (HEADER_BYTES..=MAX_MESSAGE_BYTES).contains(&length),
            "it does not speak libvirt's protocol"
        );
        let mut body = vec![0; length - HEADER_BYTES];
        self.socket.read_exact(&mut body).context("its answer is cut short")?;
        if header[24..] != [0; 4] {
            // A code, the part of libvirt that it is from, and an optional message.
            let mut error = Xdr(&body);
            let code = error.word()?;
            let _part = error.word()?;
            let has_message = error.word()?;
            bail!(if has_message != 0 { error.text()? } else { format!("error {code}") });
        }
        Ok(body)
    }
}

fn words(words: &[u32]) -> Vec<u8> {
    words.iter().flat_map(|word| word.to_be_bytes()).collect()
}

/// What is left of a message, in the encoding of RFC 4506.
struct Xdr<'a>(&'a [u8]);

impl Xdr<'_> {
    fn word(&mut self) -> Result<u32> {
        Ok(self.0.try_get_u32()?)
    }

    fn text(&mut self) -> Result<String> {
        let length = self.word()? as usize;
        let padded =
            self.0.split_off(..length.next_multiple_of(4)).context("a text is cut short")?;
        Ok(String::from_utf8_lossy(&padded[..length]).into_owned())
    }

    fn domain(&mut self) -> Result<Domain> {
        let name = self.text()?;
        let _uuid = self.0.try_get_u128()?;
        let id = self.word()?;
        let mut domain = Domain { id, name, ..Domain::default() };
        for _ in 0..self.word()? {
            let key = self.text()?;
            // The types are int, unsigned, their long forms, double, boolean and string.
            let number = match self.word()? {
                1 => self.0.try_get_i32()?.try_into().ok(),
                2 | 6 => Some(self.word()?.into()),
                3 => self.0.try_get_i64()?.try_into().ok(),
                4 => Some(self.0.try_get_u64()?),
                5 => self.0.try_get_f64().map(|_| None)?,
                7 => {
                    domain.texts.insert(key, self.text()?);
                    continue;
                }
                other => bail!("`{key}` has the unknown type {other}"),
            };
            if let Some(number) = number {
                domain.numbers.insert(key, number);
            }
        }
        Ok(domain)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_record_is_read_whole_and_refused_if_cut_anywhere() {
        let text = |text: &str| {
            let padding = vec![0; text.len().next_multiple_of(4) - text.len()];
            [&words(&[text.len() as u32]), text.as_bytes(), &padding].concat()
        };
        let record = [
            [text("db"), words(&[9, 9, 9, 9, 3, 3])],
            [text("block.0.rd.reqs"), words(&[4, 1, 2])],
            [text("unknown"), words(&[3, u32::MAX, u32::MAX])],
            [[text("block.0.name"), words(&[7])].concat(), text("vda")],
        ];
        let record = record.as_flattened().concat();
        let numbers = [("block.0.rd.reqs".into(), (1 << 32) + 2)].into();
        let texts = [("block.0.name".into(), "vda".into())].into();
        assert_eq!(
            Xdr(&record).domain().unwrap(),
            Domain { id: 3, name: "db".into(), numbers, texts }
        );
        assert!((0..record.len()).all(|length| Xdr(&record[..length]).domain().is_err()));
    }
}
