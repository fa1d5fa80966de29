#include "net/gate.h"

#include <gmock/gmock.h>

#include <future>

#include "net/dial.h"
#include "net/socket.h"
#include "roundel/error.h"

namespace roundel::net {
namespace {

using testing::HasSubstr;
using testing::ThrowsMessage;

constexpr Seconds kPatience{20};

class GateTest : public testing::Test {
 protected:
  ~GateTest() override { gate.close(); }

  Fd connect() const {
    return connect_to(resolve(gate.address().substr(gate.address().find('/') + 1)).front());
  }

  // Returns false if the other end closes first.
  static bool read(const Fd& socket, Bytes into) {
    while (!into.empty()) {
      EXPECT_TRUE(wait_readable(socket.get(), after(kPatience), {}));
      const auto size = receive_some(socket, into);
      if (!size) return false;
      into = into.subspan(*size);
    }
    return true;
  }

  void expect_first_arrival_is_a_good_caller() {
    Stream mine = dial({gate.address(), "secret", {7, 3}, kPatience});
    std::optional<Arrival> arrival = accepted.get();
    ASSERT_TRUE(arrival && arrival->stream.tls());
    EXPECT_EQ(arrival->purpose, (Purpose{7, 3}));
    mine.send(bytes_of('x'));
    char received = 0;
    EXPECT_TRUE(wait_readable(arrival->stream.socket().get(), after(kPatience), {}));
    EXPECT_EQ(arrival->stream.receive(writable_bytes_of(received)), 1);
    EXPECT_EQ(received, 'x');
  }

  Gate gate{{.secret = "secret"}};
  std::future<std::optional<Arrival>> accepted =
      std::async(std::launch::async, [this] { return gate.accept(); });
};

TEST_F(GateTest, ListensOnLoopbackByDefault) { EXPECT_THAT(gate.address(), HasSubstr("/127.0.0.1:")); }

TEST_F(GateTest, AWrongSecretIsNamedAndNotAdmitted) {
  EXPECT_THAT([&] { dial({gate.address(), "other", {}, kPatience}); },
              ThrowsMessage<Error>(HasSubstr("another secret")));
  expect_first_arrival_is_a_good_caller();
}

TEST_F(GateTest, SilentCallersDelayNobody) {
  std::vector<Fd> silent(20);
  for (Fd& socket : silent) socket = connect();
  expect_first_arrival_is_a_good_caller();
}

TEST_F(GateTest, ClosingEndsAcceptAndRefusesCalls) {
  gate.close();
  EXPECT_FALSE(accepted.get());
  EXPECT_THROW(dial({gate.address(), "secret", {}, kPatience, /*persist=*/false}), Error);
}

TEST_F(GateTest, ACallerThatWasCrowdedOutCallsAgain) {
  const Fd listener = listen_on(resolve("127.0.0.1:0").front());
  const std::string address = local_endpoint(listener).text();
  auto call = std::async(std::launch::async,
                         [&] { return dial({address, "secret", {}, kPatience, /*persist=*/false}); });
  ASSERT_TRUE(wait_readable(listener.get(), after(kPatience), {}));
  Fd socket = accept_from(listener);
  send_some(socket, bytes_of(make_greeting(1)));
  char first = 0;
  ASSERT_TRUE(read(socket, writable_bytes_of(first)));
  socket.reset();

  ASSERT_TRUE(wait_readable(listener.get(), after(kPatience), {}));
  socket = accept_from(listener);
  const Greeting greeting = make_greeting(1);
  send_some(socket, bytes_of(greeting));
  Tls tls("secret", greeting, std::nullopt);
  for (auto progress = Tls::Progress::kWaiting; progress == Tls::Progress::kWaiting;) {
    ASSERT_TRUE(read(socket, writable_bytes_of(first)));
    progress = tls.shake(bytes_of(first));
    send_some(socket, std::as_bytes(std::span(tls.output())));
    tls.output().clear();
  }
  send_some(socket, bytes_of(kAdmitted));
  EXPECT_TRUE(call.get());
}

TEST(Endpoint, ReadsAndWritesEachForm) {
  for (const char* text : {"127.0.0.1:80", "[::1]:65535", "@name"})
    EXPECT_EQ(resolve(text).front().text(), text);
  for (const char* text : {"127.0.0.1", "127.0.0.1:x", "127.0.0.1:65536"}) {
    EXPECT_THROW(resolve(text), std::invalid_argument) << text;
  }
}

}  // namespace
}  // namespace roundel::net
