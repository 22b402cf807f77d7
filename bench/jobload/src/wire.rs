//! A blocking connection that writes what has gathered before it waits to read.

use anyhow::{Result, ensure};
use std::io::{BufRead, BufReader, Read, Write};
use std::net::TcpStream;
use std::time::Duration;

pub struct Wire {
    reader: BufReader<TcpStream>,
    pub out: Vec<u8>,
}

impl Wire {
    pub fn connect(port: u16) -> Result<Self> {
        let stream = TcpStream::connect(("127.0.0.1", port))?;
        stream.set_nodelay(true)?;
        stream.set_read_timeout(Some(Duration::from_secs(60)))?;
        Ok(Wire { reader: BufReader::with_capacity(256 << 10, stream), out: Vec::new() })
    }

    pub fn put(&mut self, parts: &[&[u8]]) {
        parts.iter().for_each(|part| self.out.extend_from_slice(part));
    }

    fn flush(&mut self) -> Result<()> {
        Ok(self.reader.get_mut().write_all(&std::mem::take(&mut self.out))?)
    }

    /// Without its line break.
    pub fn line(&mut self) -> Result<String> {
        self.flush()?;
        let mut line = String::new();
        ensure!(self.reader.read_line(&mut line)? > 0, "the server closed the connection");
        line.truncate(line.trim_end_matches(['\r', '\n']).len());
        Ok(line)
    }

    /// The rest of a line that has to start with `prefix`.
    pub fn expect(&mut self, prefix: &str) -> Result<String> {
        let mut line = self.line()?;
        ensure!(line.starts_with(prefix), "expected {prefix:?}, got {line:?}");
        line.drain(..prefix.len());
        Ok(line)
    }

    pub fn bytes(&mut self, count: usize) -> Result<Vec<u8>> {
        self.flush()?;
        let mut bytes = vec![0; count];
        self.reader.read_exact(&mut bytes)?;
        Ok(bytes)
    }
}
