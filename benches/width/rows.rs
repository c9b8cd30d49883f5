//! The rows of main.py, through the Rust crate.

use std::any::Any;
use std::error::Error;
use std::pin::pin;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};
use std::task::{Context, Poll, Wake, Waker};
use std::thread::{self, Thread};
use std::time::{Duration, Instant};

use pubsub::{After, Broker, Client, Mailbox, MailboxOptions, Message, PublisherOptions, Stream, StreamEvent};

type Result<T> = std::result::Result<T, Box<dyn Error>>;
type Value = (u64, String);

const CHANNEL: &str = "orders.eu-west.created";
const WAIT: Duration = Duration::from_secs(5);
const DEFAULT: MailboxOptions = MailboxOptions::new();

/// Wakes the measuring thread: for a future, or when the callbacks have had a whole burst.
struct Bell {
    thread: Thread,
    heard: AtomicUsize,
}

impl Wake for Bell {
    fn wake(self: Arc<Self>) {
        self.thread.unpark();
    }
}

struct Cell {
    data: Vec<u8>,
    count: usize,
    pause: Duration,
    near: Broker,
    far: Broker,
    bell: Arc<Bell>,
}

fn names(count: usize, end: &str) -> Vec<String> {
    (0..count).map(|i| format!("user.{}.inbox{end}", i * i * 7919)).collect()
}

impl Cell {
    /// The median of the bursts of 12 ms, after one to warm up.
    fn measure(&self, mut burst: impl FnMut() -> Result<usize>) -> Result<f64> {
        let (mut costs, end) = (Vec::new(), Instant::now() + Duration::from_millis(12));
        while costs.len() < 2 || Instant::now() < end {
            thread::sleep(self.pause);
            let start = Instant::now();
            assert_eq!(burst()?, self.count, "the work was not done");
            costs.push(start.elapsed());
        }
        costs[1..].sort();
        Ok(costs[costs.len().div_ceil(2)].as_nanos() as f64 / self.count as f64)
    }

    /// How many of `count` calls gave true.
    fn tally(&self, mut call: impl FnMut(usize) -> Result<bool>) -> Result<usize> {
        (0..self.count).map(|i| call(i).map(usize::from)).sum()
    }

    fn each(&self, mut call: impl FnMut(usize) -> Result<bool>) -> Result<f64> {
        self.measure(|| self.tally(&mut call))
    }

    fn send_then<T>(
        &self,
        mut send: impl FnMut(usize) -> Result<T>,
        mut take: impl FnMut() -> Result<usize>,
    ) -> Result<f64> {
        self.measure(|| (0..self.count).try_for_each(|i| send(i).map(drop)).and_then(|()| take()))
    }

    fn block_on<T>(&self, future: impl Future<Output = T>) -> T {
        let (mut future, waker) = (pin!(future), Waker::from(self.bell.clone()));
        loop {
            match future.as_mut().poll(&mut Context::from_waker(&waker)) {
                Poll::Ready(output) => return output,
                Poll::Pending => thread::park(),
            }
        }
    }

    /// A function to call with the size of each payload that a callback gets.
    fn hear(&self) -> impl Fn(usize) + Send + Sync + use<> {
        let (bell, size, count) = (self.bell.clone(), self.data.len(), self.count);
        move |len| {
            if len == size && bell.heard.fetch_add(1, SeqCst) + 1 == count {
                bell.thread.unpark();
            }
        }
    }

    fn wait_for_all(&self) -> Result<usize> {
        while self.bell.heard.load(SeqCst) < self.count {
            thread::park();
        }
        Ok(self.bell.heard.swap(0, SeqCst))
    }

    fn client(&self, options: MailboxOptions) -> Client {
        let hear = self.hear();
        self.far.client_with_options(options, move |message| hear(message.data().len()))
    }

    fn subscribe(&self, client: &Client, to_pattern: bool) -> Result<()> {
        if to_pattern { client.psubscribe("user.*") } else { client.subscribe(CHANNEL) }?;
        Ok(client.flush(WAIT)?)
    }

    fn mailbox(&self, to_pattern: bool) -> Result<Mailbox> {
        let mailbox = self.far.mailbox(DEFAULT);
        self.subscribe(&mailbox, to_pattern).map(|()| mailbox)
    }

    fn is_whole(&self, message: &Message) -> bool {
        message.data().len() == self.data.len()
    }

    fn poll_all(&self, mailbox: &Mailbox) -> Result<usize> {
        let mut whole = 0;
        while whole < self.count {
            mailbox.poll(256, Some(WAIT), |message| whole += usize::from(self.is_whole(message)))?;
        }
        Ok(whole)
    }

    /// A stream that is deleted after `row` has measured it.
    fn with_stream(&self, entries: usize, row: impl FnOnce(&Stream) -> Result<f64>) -> Result<f64> {
        let stream = self.near.stream(CHANNEL, Default::default())?;
        (0..entries).try_for_each(|_| stream.publish(&self.data).map(drop))?;
        let cost = row(&stream);
        stream.delete()?;
        cost
    }
}

fn messages(c: &Cell, row: &str) -> Result<f64> {
    let (near, data, to_pattern) = (&c.near, &c.data[..], row.ends_with(".pattern"));
    let channels = if to_pattern { names(100, "") } else { vec![CHANNEL.to_owned(); 100] };
    let publish = |i: usize| Ok(near.publish(&channels[i % 100], data)?);
    if row.starts_with("callback") || row == "group" {
        let clients = match row {
            "group" => vec![c.client(DEFAULT.group("workers")), c.client(DEFAULT.group("workers"))],
            _ => vec![c.client(DEFAULT)],
        };
        clients.iter().try_for_each(|client| c.subscribe(client, to_pattern))?;
        return c.send_then(publish, || c.wait_for_all());
    }
    let mailbox = c.mailbox(to_pattern)?;
    let receive = |_| Ok(c.is_whole(&*mailbox.receive()?));
    match row {
        "receive" | "receive.pattern" => c.send_then(publish, || c.tally(receive)),
        "receive.async" => c.send_then(
            |_| Ok(c.block_on(near.publish_async(CHANNEL, data))?),
            || c.tally(|_| Ok(c.is_whole(&*c.block_on(mailbox.receive_async())?))),
        ),
        "batch" => c.send_then(publish, || {
            let (mut whole, mut batch) = (0, Vec::new());
            while whole < c.count {
                mailbox.receive_batch(&mut batch, 256, Some(WAIT))?;
                whole += batch.drain(..).filter(|message| c.is_whole(message)).count();
            }
            Ok(whole)
        }),
        "poll" => c.send_then(publish, || c.poll_all(&mailbox)),
        "publisher" => {
            let mut handle = near.publisher(PublisherOptions::new())?;
            c.send_then(|_| Ok(handle.publish(CHANNEL, data)?), || c.poll_all(&mailbox))
        }
        "parts" => {
            let (head, tail) = data.split_at(data.len() / 2);
            c.send_then(|_| Ok(near.publish_parts(CHANNEL, &[head, tail])?), || c.tally(receive))
        }
        "loan" => {
            let lend = |_| {
                let mut loan = near.loan(data.len())?;
                loan.copy_from_slice(data);
                Ok(loan.publish(CHANNEL)?)
            };
            c.send_then(lend, || c.tally(receive))
        }
        "confirmed" => c.each(|i| Ok(near.publish_confirmed(CHANNEL, data, WAIT)? == 1 && receive(i)?)),
        "confirmed.async" => {
            c.each(|i| Ok(c.block_on(near.publish_confirmed_async(CHANNEL, data, WAIT))? == 1 && receive(i)?))
        }
        "flush" => c.each(|i| publish(i).and_then(|_| Ok(near.flush(WAIT)?)).and_then(|()| receive(i))),
        "flush.async" => {
            c.each(|i| publish(i).and_then(|_| Ok(c.block_on(near.flush_async(WAIT))?)).and_then(|()| receive(i)))
        }
        _ => Err(format!("no row is called {row}").into()),
    }
}

fn topics(c: &Cell, row: &str) -> Result<f64> {
    let (near, far) = (c.near.topic::<Value>(CHANNEL)?, c.far.topic::<Value>(CHANNEL)?);
    let value = (7, c.data.iter().map(|byte| char::from(b'a' + byte % 26)).collect::<String>());
    let (publish, is_whole) = (|_| Ok(near.publish(&value)?), |got: Value| got.1.len() == c.data.len());
    match row {
        "callback.topic" => {
            let hear = c.hear();
            let client = far.subscribe(DEFAULT, move |value| hear(value.1.len()))?;
            client.flush(WAIT)?;
            c.send_then(publish, || c.wait_for_all())
        }
        "receive.topic" => {
            let mailbox = far.mailbox(DEFAULT)?;
            mailbox.flush(WAIT)?;
            c.send_then(publish, || c.tally(|_| Ok(is_whole(mailbox.receive()?))))
        }
        _ => {
            let _service = far.serve(DEFAULT, Ok::<Value, String>)?;
            c.far.flush(WAIT)?;
            c.each(|_| Ok(is_whole(near.request(&value, WAIT)?)))
        }
    }
}

fn requests(c: &Cell, row: &str) -> Result<f64> {
    let serve = || c.far.serve(CHANNEL, DEFAULT, |request| Ok::<_, String>(request.data().to_vec()));
    let _services = (serve()?, row.starts_with("gather").then(serve).transpose()?);
    c.far.flush(WAIT)?;
    let (near, data) = (&c.near, &c.data[..]);
    match row {
        "request" => c.each(|_| Ok(c.is_whole(&*near.request(CHANNEL, data, WAIT)?))),
        "request.async" => c.each(|_| Ok(c.is_whole(&*c.block_on(near.request_async(CHANNEL, data, WAIT))?))),
        "gather" => c.each(|_| Ok(near.gather(CHANNEL, data, WAIT).into_result()?.len() == 2)),
        _ => c.each(|_| Ok(c.block_on(near.gather_async(CHANNEL, data, WAIT)).into_result()?.len() == 2)),
    }
}

fn streams(c: &Cell, row: &str) -> Result<f64> {
    let is_whole = |event| matches!(event, StreamEvent::Entry(entry) if entry.data().len() == c.data.len());
    let entries = if matches!(row, "stream.read" | "stream.last") { c.count } else { 0 };
    c.with_stream(entries, |stream| {
        let append = |_| Ok(stream.publish(&c.data).map(|_| true)?);
        let append_async = |_| Ok(c.block_on(stream.publish_async(&c.data)).map(|_| true)?);
        let mailbox = || c.far.stream(CHANNEL, Default::default())?.mailbox(After::Start);
        match row {
            "stream.publish" => c.each(append),
            "stream.publish.async" => c.each(append_async),
            "stream.receive" => {
                let mailbox = mailbox()?;
                c.send_then(append, || c.tally(|_| Ok(is_whole(mailbox.receive()?))))
            }
            "stream.receive.async" => {
                let mut mailbox = mailbox()?;
                c.send_then(append_async, || c.tally(|_| Ok(is_whole(c.block_on(mailbox.receive_async())?))))
            }
            "stream.read" => c.measure(|| Ok(stream.read(After::Start, c.count)?.len())),
            _ => c.each(|_| Ok(stream.last()?.is_some())),
        }
    })
}

fn subscriptions(c: &Cell, row: &str) -> Result<f64> {
    type Change = fn(&Client, &str) -> pubsub::Result<usize>;
    let (add, remove, end): (Change, Change, _) = match row {
        "psubscribe" => (|to, name| to.psubscribe(name), |to, name| to.punsubscribe(name), ".*"),
        "path_subscribe" => (|to, name| to.path_subscribe(name), |to, name| to.path_unsubscribe(name), "/**"),
        _ => (|to, name| to.subscribe(name), |to, name| to.unsubscribe(name), ""),
    };
    let (client, wanted) = (c.client(DEFAULT), names(c.count, end));
    let change = |call: Change| -> Result<usize> {
        let left = wanted.iter().try_fold(0, |_, name| call(&client, name))?;
        Ok(c.far.flush(WAIT).map(|()| left)?)
    };
    match row {
        "numsub" => change(add).and_then(|_| c.each(|i| Ok(c.far.numsub(&wanted[i])? == 1))),
        "channels" => change(add).and_then(|_| c.measure(|| Ok(c.far.channels_matching("user.*")?.len()))),
        "totals" => change(add).and_then(|_| c.each(|_| Ok(c.far.totals().channels as usize == c.count))),
        "client" | "mailbox" => c.measure(|| {
            let mut made: Vec<Box<dyn Any>> = Vec::new();
            let done = c.tally(|i| {
                let (subscriptions, kept): (_, Box<dyn Any>) = if row == "client" {
                    let client = c.client(DEFAULT);
                    (client.subscribe(&wanted[i]), Box::new(client))
                } else {
                    let mailbox = c.far.mailbox(DEFAULT);
                    (mailbox.subscribe(&wanted[i]), Box::new(mailbox))
                };
                made.push(kept);
                Ok(subscriptions? == 1)
            });
            c.far.flush(WAIT)?;
            drop(made);
            c.far.flush(WAIT)?;
            done
        }),
        _ => c.measure(|| Ok(change(add)? - change(remove)?)),
    }
}

fn presence(c: &Cell, row: &str) -> Result<f64> {
    let (room, seen) = (c.near.presence(CHANNEL)?, c.far.presence(CHANNEL)?);
    let join_all = || (0..c.count).map(|_| Ok(room.join("ann", &c.data)?)).collect::<Result<Vec<_>>>();
    if row == "presence.join" {
        return c.measure(|| Ok(join_all().and_then(|_entries| Ok(room.list()?.len()))? - room.list()?.len()));
    }
    let (entries, mut value) = (join_all()?, c.data.clone());
    room.flush(WAIT)?;
    if row == "presence.list" {
        return c.measure(|| Ok(seen.list()?.len()));
    }
    c.measure(|| {
        value[0] ^= 1;
        entries.iter().try_for_each(|entry| entry.update(&value))?;
        Ok(room.list()?.len())
    })
}

fn answer(c: &Cell, row: &str, url: &str) -> Result<f64> {
    match row.split('.').next().unwrap_or(row) {
        _ if row.ends_with(".topic") => topics(c, row),
        "request" | "gather" => requests(c, row),
        "stream" => streams(c, row),
        "presence" => presence(c, row),
        "subscribe" | "psubscribe" | "path_subscribe" | "client" | "mailbox" | "numsub" | "channels" | "totals" => {
            subscriptions(c, row)
        }
        "unheard" => c.measure(|| {
            let unheard = c.tally(|_| Ok(c.near.publish(CHANNEL, &c.data)? == 0));
            c.near.flush(WAIT)?;
            unheard
        }),
        "streams" => {
            let open = |name| Ok(c.near.stream(name, Default::default())?);
            let all = names(c.count, "").into_iter().map(open).collect::<Result<Vec<_>>>()?;
            all.iter().try_for_each(|stream| stream.publish(&c.data).map(drop))?;
            let cost = c.measure(|| Ok(c.far.streams("user.*")?.len()));
            all.iter().try_for_each(|stream| stream.delete().map(drop))?;
            cost
        }
        "connect" => c.each(|_| Ok(Broker::connect(url)?.members() != Some(0))),
        "peers" => c.each(|_| Ok(!c.near.peers(WAIT)?.iter().any(|peer| peer.stalled))),
        _ => messages(c, row),
    }
}

fn main() -> Result<()> {
    for line in std::io::stdin().lines() {
        let line = line?;
        let [row, url, size, count, pause_us] = line.split(' ').collect::<Vec<_>>()[..] else {
            return Err("a line has five words".into());
        };
        let cell = Cell {
            data: (0..size.parse()?).map(|i: u32| (i.wrapping_mul(2_654_435_761) >> 24) as u8).collect(),
            count: count.parse()?,
            pause: Duration::from_micros(pause_us.parse()?),
            near: Broker::connect(url)?,
            far: Broker::connect(url)?,
            bell: Arc::new(Bell { thread: thread::current(), heard: AtomicUsize::new(0) }),
        };
        let cost = answer(&cell, row, url)?;
        drop(cell);
        println!("{cost}");
    }
    Ok(())
}
