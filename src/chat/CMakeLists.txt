lathe_module(chat lathe_text)
lathe_tests(chat lathe_chat)
