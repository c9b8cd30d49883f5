//! Prints iceoryx2's median round trip between two processes, in nanoseconds, for `bus.round-trip.iceoryx2`.
//!
//! The work is that of benches/native/bus.cpp: 64 bytes each way. Both sides busy-wait, which is iceoryx2's fastest.

use std::error::Error;
use std::process::Command;
use std::time::Instant;

use iceoryx2::prelude::*;

const WARM_UP: usize = 500;
const TRIPS: usize = 3000;

type Payload = [u8; 64];

fn main() -> Result<(), Box<dyn Error>> {
    set_log_level(LogLevel::Error);
    let parent = std::env::args().nth(1);
    let is_echo = parent.is_some();
    let id = parent.unwrap_or_else(|| std::process::id().to_string());

    let node = NodeBuilder::new().create::<ipc::Service>()?;
    let open = |name: &str| -> Result<_, Box<dyn Error>> {
        let name: ServiceName = format!("libpubsub-bench/{id}/{name}").as_str().try_into()?;
        let builder = node.service_builder(&name).publish_subscribe::<Payload>();
        Ok(builder.max_publishers(1).max_subscribers(1).history_size(0).open_or_create()?)
    };
    let (ping, pong) = (open("ping")?, open("pong")?);
    let (outward, inward) = if is_echo { (&pong, &ping) } else { (&ping, &pong) };
    let (publisher, subscriber) = (outward.publisher_builder().create()?, inward.subscriber_builder().create()?);
    let receive = || -> Result<(), Box<dyn Error>> {
        loop {
            if let Some(sample) = subscriber.receive()? {
                return if sample.payload()[63] == b'x' { Ok(()) } else { Err("a wrong payload came".into()) };
            }
        }
    };

    if is_echo {
        for _ in 0..WARM_UP + TRIPS {
            receive()?;
            publisher.send_copy([b'x'; 64])?;
        }
        // The other may not have read the last one yet.
        std::io::stdin().read_line(&mut String::new())?;
        return Ok(());
    }
    let mut echo = Command::new(std::env::current_exe()?).arg(&id).stdin(std::process::Stdio::piped()).spawn()?;
    let mut times = Vec::new();
    while times.len() < WARM_UP + TRIPS {
        let start = Instant::now();
        if publisher.send_copy([b'x'; 64])? == 1 {
            receive()?;
            times.push(start.elapsed());
        } else if echo.try_wait()?.is_some() {
            return Err("the echo has ended".into());
        }
    }
    echo.wait()?;
    times[WARM_UP..].sort();
    println!("{}", times[WARM_UP + TRIPS / 2].as_nanos());
    Ok(())
}
