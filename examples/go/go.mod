module slotline

go 1.19
