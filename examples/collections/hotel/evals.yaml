# The members share this file, and go by their functions' names in it.
cases:
  - {question: What would a double room cost for two nights?, expect_skill: quote}
  - {question: Give me the price of a single room in March, expect_skill: quote}
  - {skill: quote, arguments: {room: single, arrival: 2027-03-01}, expect_data: {total: "90.00"}}
  - {question: Reserve a double room for Ada, expect_skill: book}
  - {question: Book a room for Sam from Friday, expect_skill: book}
  - {skill: book, arguments: {guest: Ada, stay: {room: single, arrival: 2027-03-01, nights: 2}}}
  - {question: Which reservations does Ada already have?, expect_skill: find_bookings}
  - {question: List the existing bookings of Sam, expect_skill: find_bookings}
  - {skill: find_bookings, arguments: {guest: Nobody}, expect_data: []}
  - {question: Convert 5 miles to kilometres, expect_skill: null}
  - {question: Translate this letter into French, expect_skill: null}
