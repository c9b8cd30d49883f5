//! Files that last as long as a test, and certificates made there.

use std::path::PathBuf;
use std::process::Command;

const NEW_KEY: &str = "-newkey ec -pkeyopt ec_paramgen_curve:prime256v1 -nodes";

/// A directory of this test's own. Its path is short enough for a socket.
pub struct Scratch(PathBuf);

impl Scratch {
    pub fn new(name: &str) -> Self {
        let path = std::env::temp_dir().join(format!("pubsub-{}-{name}", std::process::id()));
        std::fs::create_dir(&path).unwrap();
        Self(path)
    }

    pub fn path(&self, name: &str) -> String {
        self.0.join(name).into_os_string().into_string().unwrap()
    }

    pub fn openssl(&self, words: &str) {
        let output = Command::new("openssl").args(words.split_whitespace()).current_dir(&self.0).output();
        let output = output.expect("this test needs openssl on PATH");
        assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
    }

    /// Makes NAME.pem and NAME.key.
    pub fn certify(&self, name: &str, arguments: &str) {
        self.openssl(&format!("req -x509 {NEW_KEY} -subj /CN={name} -keyout {name}.key -out {name}.pem {arguments}"));
    }

    /// The same under ca.pem, as many guides do it. Before OpenSSL 3.2 that gives an X.509 certificate of version 1.
    pub fn certify_without_extensions(&self, name: &str) {
        self.openssl(&format!("req -new {NEW_KEY} -subj /CN={name} -keyout {name}.key -out {name}.csr"));
        self.openssl(&format!("x509 -req -in {name}.csr -CA ca.pem -CAkey ca.key -out {name}.pem"));
    }
}

impl Drop for Scratch {
    fn drop(&mut self) {
        std::fs::remove_dir_all(&self.0).unwrap();
    }
}
